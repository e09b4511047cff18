"""AnnData, 10x and Loom files give cells. The AnnData files are compared with what anndata reads back."""

import itertools

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from layout_support import as_suggested, converted, equal, inspected, refusal
from support import write

from h5convert import ShardDataset

KINDS = ["B", "NK", "T", "mönocyte"]
GENES = [f"g{number}" for number in range(12)]


def counts(rng, cells, genes=12, dtype="f4"):
    return (rng.integers(1, 9, (cells, genes)) * (rng.random((cells, genes)) < 0.3)).astype(dtype)


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else np.asarray(matrix)


def write_cells(path, rng, form=scipy.sparse.csr_matrix, genes=GENES, dtype="f4", **columns):
    cells = int(rng.integers(1, 20))
    categories = list(rng.permutation(KINDS)[: rng.integers(1, 5)])
    obs = {
        "kind": pd.Categorical.from_codes(rng.integers(-1, len(categories), cells), categories),
        "total counts": rng.random(cells),
        "reads": pd.array(rng.choice([1, 2, None], cells), "Int64"),
        **columns,
    }
    data = anndata.AnnData(
        form(counts(rng, cells, len(genes), dtype)),
        obs=pd.DataFrame(obs, [f"{path}-{number}" for number in range(cells)]),
        var=pd.DataFrame({"variable": np.arange(len(genes)) % 2 == 0}, genes),
        layers={"spliced": form(counts(rng, cells, len(genes)))},
        obsm={"X_pca": rng.random((cells, 40))},
        obsp={"distances": rng.random((cells, cells))},
        uns={"colours": np.arange(cells)},
    )
    data.raw = data.copy()
    data.write_h5ad(path, compression=rng.choice([None, "gzip"]))
    return path


def names_of(ds, field):
    names = {code: name for name, code in ds.enums[field].items()}
    return [names.get(code) for code in ds.column(field).tolist()]


@pytest.mark.parametrize("seed", range(3))
def test_cells_equal_what_anndata_reads(seed, tuning):
    rng = np.random.default_rng(seed)
    form = [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix, np.asarray][seed]
    files = [write_cells(f"{number}.h5ad", rng, form) for number in range(1 + (seed + 1) % 3)]

    ds, _ = converted(*files, "--shard-size", "1KiB", out=["shards", "shards.zarr"][seed % 2])

    theirs = [anndata.read_h5ad(file) for file in files]
    obs = pd.concat([each.obs.astype({"kind": object}) for each in theirs])
    matrices = {
        "X": [each.X for each in theirs],
        "layers/spliced": [each.layers["spliced"] for each in theirs],
        "obsm/X_pca": [each.obsm["X_pca"] for each in theirs],
        "raw/X": [each.raw.X for each in theirs],
    }
    for field, parts in matrices.items():
        equal(ds.column(field), np.concatenate([dense(part) for part in parts]), strict=True)
    assert list(ds.column("obs/_index")) == list(obs.index)
    assert names_of(ds, "obs/kind/codes") == [None if pd.isna(kind) else kind for kind in obs["kind"]]
    assert list(ds.arrays["obs/kind/categories"][:]) == list(ds.enums["obs/kind/codes"])
    equal(ds.column("obs/total counts"), obs["total counts"])
    equal(ds.column("obs/reads"), obs["reads"].to_numpy(float, na_value=np.nan))
    assert len(ds.fields) == 8
    assert list(ds.arrays["var/_index"][:]) == GENES
    assert {"obsp/distances", "uns/colours"} <= {*ds.arrays, *ds.segments[0].arrays}


@pytest.fixture
def rng():
    return np.random.default_rng(7)


def test_inspect_says_what_it_recognised(rng):
    found = inspected(write_cells("a.h5ad", rng))
    assert (found["convention"], found["command"]) == ("AnnData", ["convert", "a.h5ad"])
    assert found["samples"] == anndata.read_h5ad("a.h5ad").n_obs
    assert list(converted("a.h5ad", *found["selection"])[0].fields) == list(found["fields"])


@pytest.mark.parametrize(("genes", "how"), [(GENES[::-1], "another order"), ([*GENES[:-1], "x"], "differ")])
@pytest.mark.parametrize("options", [[], ["-f", "X"]])
def test_files_whose_genes_differ_are_refused_with_both_names(genes, how, options, rng):
    message = refusal(write_cells("a.h5ad", rng), write_cells("b.h5ad", rng, genes=genes), *options)
    assert all(word in message for word in ("genes", how, "a.h5ad", "b.h5ad"))


def test_exclude_and_keep_adjust_the_convention(rng):
    files = write_cells("a.h5ad", rng), write_cells("b.h5ad", rng, genes=GENES[::-1])
    excluded = [
        word for glob in ("X", "layers", "raw", "obs/kind", "obs/reads", "uns/*") for word in ("--exclude", glob)
    ]
    ds, printed = converted(*files, *excluded, "--keep", "obs/_index")
    assert list(ds.fields) == ["obs/total counts", "obsm/X_pca"]
    assert "obs/_index" in ds.segments[1].arrays
    assert "warning" not in printed


def test_a_column_that_some_files_lack_is_named(rng):
    files = write_cells("a.h5ad", rng), write_cells("b.h5ad", rng, age=3)
    ds, printed = converted(*files)
    assert "obs/age" not in ds.fields
    equal(ds.segments[1].arrays["obs/age"][:], anndata.read_h5ad("b.h5ad").obs["age"])
    assert "b.h5ad has it and a.h5ad does not: obs/age" in printed
    ds, _ = converted(*files, "--skip-incomplete")
    equal(ds.column("obs/age"), [3] * anndata.read_h5ad("b.h5ad").n_obs)


def test_counts_of_different_widths_are_joined(rng):
    files = write_cells("a.h5ad", rng, dtype="i2"), write_cells("b.h5ad", rng, dtype="f4")
    expected = np.concatenate([dense(anndata.read_h5ad(file).X) for file in files])
    equal(converted(*files)[0].column("X"), expected, strict=True)


def ten_x(group, matrix, genes=GENES):
    columns = scipy.sparse.csc_matrix(matrix.T)
    ids = "features/id" if group == "matrix" else "genes"
    parts = {"data": columns.data, "indices": columns.indices, "indptr": columns.indptr, "shape": columns.shape}
    parts |= {"barcodes": [b"AAAC-%d" % number for number in range(len(matrix))], ids: np.array(genes, "S")}
    return {f"{group}/{name}": values for name, values in parts.items()}


@pytest.mark.parametrize("group", ["matrix", "GRCh38"])
def test_a_10x_matrix_gives_a_sample_for_each_barcode(group, rng):
    matrices = [counts(rng, cells, dtype="i4") for cells in (12, 5)]
    files = [write(f"{number}.h5", ten_x(group, matrix)) for number, matrix in enumerate(matrices)]
    ds, _ = converted(*files)
    equal(ds.column("matrix"), np.concatenate(matrices), strict=True)
    assert ds[13]["barcodes"] == "AAAC-1"
    assert [list(array[:]) for array in ds.arrays.values()] == [GENES]
    assert "0.h5" in refusal(files[0], write("other.h5", ten_x(group, matrices[1], GENES[::-1])))


def test_each_genome_of_a_10x_file_has_its_command(rng):
    write("a.h5", ten_x("hg19", counts(rng, 6)) | ten_x("mm10", counts(rng, 4)))
    message = refusal("a.h5")
    assert "6 samples" in message and "-f matrix=hg19" in message
    assert "4 samples" in message and "-f matrix=mm10" in message


def loom(path, matrix, genes=GENES):
    datasets = {"matrix": matrix.T, "layers/spliced": 2 * matrix.T, "row_attrs/Gene": np.array(genes, "S")}
    datasets |= {"col_attrs/Clusters": np.arange(len(matrix)), "col_attrs/tSNE": matrix[:, :2]}
    write(path, datasets)
    with h5py.File(path, "a") as file:
        file.create_group("col_graphs")
    return path


def test_loom_gives_its_columns(rng):
    matrices = [counts(rng, 12), counts(rng, 5)]
    ds, _ = converted(loom("a.loom", matrices[0]), loom("b.loom", matrices[1]))
    equal(ds.column("matrix"), np.concatenate(matrices))
    equal(ds.column("layers/spliced"), 2 * np.concatenate(matrices))
    equal(ds.column("col_attrs/tSNE"), np.concatenate(matrices)[:, :2])
    assert list(ds.arrays) == ["row_attrs/Gene"]
    assert "genes are in another order" in refusal("a.loom", loom("c.loom", matrices[1], GENES[::-1]))


def test_a_damaged_first_file_does_not_hide_the_convention(rng, tmp_path):
    (tmp_path / "a.loom").write_text("not HDF5")
    ds, _ = converted("a.loom", loom("b.loom", counts(rng, 5)), "--skip-bad")
    assert len(ds) == 5


def test_targets_in_other_files_are_paired_within_each_split(rng):
    matrices = {f"{role}_{split}": counts(rng, cells) for role in "xy" for split, cells in (("test", 3), ("train", 5))}
    for name, matrix in matrices.items():
        loom(f"raw/{name}.loom", matrix)
    converted("raw", out="plain", split="all")
    as_suggested(inspected("raw"))
    for out, split in itertools.product(["plain", "shards"], ["train", "test"]):
        ds = ShardDataset(out, split=split)
        equal(ds.column("matrix"), matrices[f"x_{split}"])
        equal(ds.column("y/matrix"), matrices[f"y_{split}"])


@pytest.mark.parametrize(("axis", "has_obsmap"), [(1, True), (0, False)])
def test_modalities_that_may_have_other_cells_each_have_their_command(axis, has_obsmap, rng):
    matrices = {"prot": counts(rng, 4), "rna": counts(rng, 4)}
    with h5py.File("a.h5mu", "w") as file:
        anndata.io.write_elem(file, "mod", {name: anndata.AnnData(matrix) for name, matrix in matrices.items()})
        if has_obsmap:
            anndata.io.write_elem(file, "obsmap", dict.fromkeys(matrices, np.arange(1, 5, dtype="u4")))
        file.attrs.update({"encoding-type": "MuData", "axis": axis})
    message, found = refusal("a.h5mu"), inspected("a.h5mu")
    assert "does not say that its modalities have the same cells" in message
    for reading, (name, matrix) in zip((found, *found["alternatives"]), matrices.items(), strict=True):
        assert reading["command_line"] in message
        equal(as_suggested(reading).column(f"mod/{name}/X"), matrix)


@pytest.mark.filterwarnings("ignore")  # anndata warns of its old format
def test_genes_that_anndata_0_7_stores_as_a_categorical_are_compared_by_name(rng):
    for file, genes in {"a.h5ad": ["w", "x"], "b.h5ad": ["x", "z"]}.items():
        datasets = {"obs/_index": ["c1", "c2", "c3"], "var/_index": [0, 1], "var/__categories/_index": genes}
        with h5py.File(write(file, {"X": counts(rng, 3, 2), **datasets}), "a") as opened:
            for frame in ("obs", "var"):
                opened[frame].attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
                opened[frame].attrs.update({"_index": "_index", "column-order": []})
            opened["var/__categories/_index"].attrs["ordered"] = False
            opened["var/_index"].attrs["categories"] = opened["var/__categories/_index"].ref
    assert "genes differ" in refusal("a.h5ad", "b.h5ad")
    theirs = anndata.concat(list(map(anndata.read_h5ad, ["a.h5ad", "b.h5ad"])), join="outer", fill_value=0)
    equal(converted("a.h5ad", "b.h5ad", "--genes", "union")[0].column("X"), theirs.X)


def test_loom_genes_under_an_unusual_name_are_still_compared(rng):
    for file, genes in {"a.loom": ["p", "q", "r"], "b.loom": ["p", "q", "s"]}.items():
        per_gene = {"row_attrs/Chr": ["1", "1", "2"], "row_attrs/Symbol": genes}
        write(file, {"matrix": counts(rng, 3, 4), "col_attrs/n": np.arange(4), **per_gene})
    assert "genes differ" in refusal("a.loom", "b.loom")


def test_a_10x_matrix_without_its_shape_is_called_damaged():
    parts = {"barcodes": ["c1"], "data": [1], "indices": [0], "indptr": [0, 1], "features/id": GENES}
    assert "lacks shape" in refusal(write("a.h5", {f"matrix/{name}": values for name, values in parts.items()}))
