"""Cell files that differ in their genes, their cells or their storage give what anndata makes of them."""

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from layout_support import as_suggested, converted, equal, inspected, refusal
from support import write

STORAGE = [np.asarray, scipy.sparse.csr_matrix, scipy.sparse.csc_matrix]


def cells(rng, names, genes, store=np.asarray):
    counts = rng.poisson(0.6, (len(names), len(genes))).astype("f4")
    obs = pd.DataFrame({"kind": pd.Categorical(rng.choice(list("ABC"), len(names)))}, names)
    var = pd.DataFrame({"length": [int(gene[1:]) * 10 for gene in genes]}, genes)
    return anndata.AnnData(store(counts), obs, var, layers={"twice": store(2 * counts)})


def dense(matrix):
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix


def genes_of(rng, count):
    return [f"g{number}" for number in rng.permutation(30)[:count]]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("how", ["union", "intersection"])
def test_genes_are_aligned_by_name(tuning, how, seed):
    rng = np.random.default_rng(seed)
    stores = [np.asarray] * 3 if seed == 0 else rng.permutation(STORAGE)
    files = [cells(rng, [f"{n}-{row}" for row in range(9 + n)], genes_of(rng, 22 + n), stores[n]) for n in range(3)]
    for number, each in enumerate(files):
        each.write_h5ad(f"{number}.h5ad", compression="gzip" if number else None)
    names = list(dict.fromkeys(gene for each in files for gene in each.var_names))
    names = [gene for gene in names if how == "union" or all(gene in each.var_names for each in files)]
    frames = [each.to_df().reindex(columns=names, fill_value=0) for each in files]

    ds, printed = converted("*.h5ad", "--genes", how, "--shard-size", "500")

    assert "warning" not in printed
    equal(ds.column("X"), pd.concat(frames).to_numpy("f4"), strict=True)
    equal(ds.column("layers/twice"), 2 * ds.column("X"))
    assert list(ds.arrays["var/_index"][:]) == names
    equal(ds.arrays["var/length"][:], [int(gene[1:]) * 10 for gene in names])


def test_inspect_suggests_the_union_and_an_update_widens_old_shards():
    rng = np.random.default_rng(0)
    files = [cells(rng, ["a", "b"], genes) for genes in (["g1", "g2"], ["g2", "g3"], ["g3", "g4"])]
    for number in range(2):
        files[number].write_h5ad(f"{number}.h5ad")
    assert "--genes union" in refusal("*.h5ad")
    found = inspected("*.h5ad")
    assert found["command"] == ["convert", "*.h5ad", "--genes", "union"]
    as_suggested(found)
    files[2].write_h5ad("2.h5ad")
    equal(as_suggested(inspected("*.h5ad")).column("X")[:2], np.pad(files[0].X, [(0, 0), (0, 2)]))


def test_loom_files_are_aligned():
    for number, genes in enumerate([[b"A", b"B"], [b"C", b"A"]]):
        matrix = np.arange(6).reshape(2, 3) + 1 + 10 * number
        write(f"{number}.loom", {"matrix": matrix, "row_attrs/Gene": genes, "col_attrs/id": np.arange(3)})
    ds, _ = converted("*.loom", "--genes", "union")
    equal(ds.column("matrix")[[0, 3]], [[1, 4, 0], [14, 0, 11]])
    assert list(ds.arrays["row_attrs/Gene"][:]) == ["A", "B", "C"]


@pytest.mark.filterwarnings("ignore:Variable names are not unique")
@pytest.mark.parametrize("genes, cause", [(["g1", "g1"], "'g1' twice"), (["g8", "g9"], "no gene in common")])
def test_genes_that_cannot_be_aligned_are_refused(genes, cause):
    for number, each in enumerate([["g1", "g2"], genes]):
        cells(np.random.default_rng(0), ["a"], each).write_h5ad(f"{number}.h5ad")
    assert cause in refusal("*.h5ad", "--genes", "intersection")


def write_mudata(path, names, modalities):
    """The elements that mudata writes."""
    obsmap = {key: each.obs_names.get_indexer(names).astype("u4")[:, None] + 1 for key, each in modalities.items()}
    elements = {
        "mod": modalities,
        "obs": pd.DataFrame({"number": np.arange(len(names))}, names),
        "var": pd.DataFrame(index=[f"{key}:{gene}" for key, each in modalities.items() for gene in each.var_names]),
        "obsmap": obsmap,
        "obsm": {key: places > 0 for key, places in obsmap.items()},
    }
    with h5py.File(path, "w") as file:
        for key, value in elements.items():
            anndata.io.write_elem(file, key, value)
        file.attrs.update({"encoding-type": "MuData", "axis": 0})


@pytest.mark.parametrize("lacking", [0, 7])
@pytest.mark.parametrize("store", STORAGE)
@pytest.mark.slow
def test_modalities_are_aligned_by_obsmap(tuning, store, lacking):
    rng = np.random.default_rng(0)
    expected = {"rna": [], "prot": []}
    for number in range(2):
        names = [f"{number}-{row}" for row in range(40)]
        modalities = {
            "rna": cells(rng, names, genes_of(rng, 30), scipy.sparse.csr_matrix),
            "prot": cells(rng, rng.permutation(names)[lacking:], ["p1", "p2", "p3"], store),
        }
        write_mudata(f"{number}.h5mu", names, modalities)
        for key, each in modalities.items():
            expected[key].append(each[[name for name in names if name in modalities["prot"].obs_names]])
    if lacking:
        assert "prot lacks 7 cells of 40" in refusal("0.h5mu")
    options = inspected("*.h5mu")["command"][1:]
    assert set(options) == {"*.h5mu", "--genes", "union", *["--skip-incomplete"] * bool(lacking)}

    ds, _ = converted(*options)

    for key, parts in expected.items():
        joined = anndata.concat(parts)[:, parts[0].var_names]
        equal(ds.column(f"mod/{key}/X"), dense(joined.X))
        assert ds.column(f"mod/{key}/obs/_index") == ds.column("obs/_index") == list(joined.obs_names)
        kinds = {code: name for name, code in ds.enums[f"mod/{key}/obs/kind/codes"].items()}
        assert [kinds[code] for code in ds.column(f"mod/{key}/obs/kind/codes")] == list(joined.obs["kind"])


def test_a_union_of_files_with_no_gene_in_common_is_refused_unless_accepted():
    for number, genes in enumerate([["g1", "g2"], ["g2", "g3"], ["E8", "E9"]]):
        cells(np.random.default_rng(0), [f"a{number}"], genes).write_h5ad(f"{number}.h5ad")
    message = refusal("*.h5ad", "--genes", "union")
    assert "2.h5ad and the others have no gene in common" in message and "--accept X" in message
    assert converted("*.h5ad", "--genes", "union", "--accept", "X")[0].fields["X"].shape == (5,)
    assert "no gene in common" in str(inspected("*.h5ad"))
