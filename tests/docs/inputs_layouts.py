"""The files that docs/layouts.md speaks of, written by the libraries of their communities."""

import datetime

import anndata
import hdf5storage
import numpy as np
import pandas as pd
import pynwb
import scipy.sparse
import xarray as xr
from support import write


def make(folder):
    rng = np.random.default_rng(0)
    (folder / "donors").mkdir()
    for donor, kinds in {"a": ["B", "NK", "B"], "b": ["T", "NK", "T"]}.items():
        obs = pd.DataFrame({"cell_type": pd.Categorical(kinds)}, [f"{donor}{n}" for n in range(3)])
        cells = anndata.AnnData(scipy.sparse.csr_matrix(rng.poisson(0.3, (3, 20)).astype("f4")), obs=obs)
        cells.write_h5ad(folder / f"donors/{donor}.h5ad")

    for name in ("t2m", "z"):
        (folder / "era5" / name).mkdir(parents=True)
        for month in ("2020-01", "2020-02"):
            times = pd.date_range(month, periods=8, freq="h")
            maps = xr.Dataset({name: (("time", "lat", "lon"), rng.random((8, 4, 6)))}, {"time": times})
            packing = {"dtype": "i2", "scale_factor": 0.001, "_FillValue": -1}
            maps.to_netcdf(folder / f"era5/{name}/{month}.nc", encoding={name: packing})

    rooms = {"images": rng.random((6, 8, 3, 4)), "scenes": np.array(["kitchen", "hall", "attic", "hall"], object)}
    hdf5storage.savemat(str(folder / "rooms.mat"), rooms, store_python_metadata=False)

    people = pd.DataFrame({"age": [30, 41], "hours": [40, 20], "income": ["low", "high"]})
    people.to_hdf(folder / "people.h5", key="df", format="table", data_columns=["income"])

    session = pynwb.NWBFile("a session", "1", datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC))
    session.add_trial(start_time=0.0, stop_time=1.0)
    for spikes in (3, 1):
        session.add_unit(spike_times=rng.random(spikes))
    with pynwb.NWBHDF5IO(folder / "session.nwb", "w") as io:
        io.write(session)

    write(
        folder / "pairs.h5",
        {f"{side}/{n}": np.eye(size) for side, size in {"lr": 2, "hr": 4}.items() for n in range(3)},
    )
    write(folder / "splits.h5", {"x_train": np.eye(4), "y_train": range(4), "x_test": np.eye(2, 4), "y_test": range(2)})
    molecules = {"water/charges": rng.random((5, 3))}
    for name, atoms in {"water": 3, "methane": 5}.items():
        molecules |= {f"{name}/conformations": rng.random((5, atoms, 3)), f"{name}/atomic_numbers": np.ones(atoms)}
    write(folder / "molecules.h5", molecules)
    write(folder / "columns.h5", {"matrix": rng.random((10, 50))})
