import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from support import write


def make(folder):
    runpy.run_path(Path(__file__).with_name("inputs_compression.py"))["make"](folder)
    rng = np.random.default_rng(0)
    for number, shape in {2: (40, 70, 70), 3: (66, 50, 90)}.items():
        image = rng.integers(1000, size=shape, dtype="i2")
        write(folder / f"ct/case_{number}.h5", {"image": image, "label": (image > 990).astype("u1")})
    (folder / "folds.csv").write_text("case,fold\ncase_0,0\ncase_1,1\ncase_2,0\ncase_3,1\n")

    (folder / "era5").mkdir()
    for month in ("2020-11", "2020-12", "2021-01"):
        times = pd.date_range(month, pd.Period(month).end_time, freq="6h")
        times = times[times.day != 10]
        fields = {name: (("time", "lat", "lon"), rng.normal(280, 9, (len(times), 4, 5))) for name in ("t2m", "z")}
        packed = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32767}
        weather = xr.Dataset(fields, {"time": times})
        weather.to_netcdf(folder / f"era5/{month}.nc", encoding=dict.fromkeys(fields, packed))
