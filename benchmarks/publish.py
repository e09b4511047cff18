"""Writes the results into the docs: the tables, and the chart."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.measure import Row, figure

DOCS = Path(__file__).parent.parent / "docs"
LABELS = {"ShardLoader": "h5convert, ShardLoader", "DataLoader": "h5convert, stock DataLoader"}


def table(rows: Sequence[Row]) -> str:
    lines = [["measure", "result", "target", "from"], ["---"] * 4, *(row.cells() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def publish(results: Mapping[str, Sequence[Row]]) -> None:
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for section, rows in results.items():
        marker = f"<!-- {section} -->\n"
        before, _, after = text.partition(marker)
        text = before + marker + table(rows) + re.sub(r"^(\|.*\n)*", "", after)
    page.write_text(text)
    if results.get("peers"):
        chart({row.name.partition(":")[0]: row.raw for row in results["peers"] if row.raw})


def chart(rates: Mapping[str, Mapping[str, float]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    picture = Figure(figsize=(9, 2.5), layout="constrained")
    for axes, (workload, measured) in zip(picture.subplots(1, len(rates)), rates.items(), strict=True):
        names = sorted(measured, key=measured.__getitem__)
        colours = ["#1f6fb5" if name in LABELS else "#a8adb3" for name in names]
        bars = axes.barh([LABELS.get(name, name) for name in names], [measured[name] for name in names], color=colours)
        axes.bar_label(bars, [figure(measured[name]) for name in names], padding=3)
        axes.set(xticks=[], xlim=(0, 1.35 * max(measured.values())))
        axes.set_title(f"{workload}: shuffled samples/s", loc="left", fontsize=11)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.tick_params(length=0)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "h5convert"}):
        picture.savefig(DOCS / "loading.svg", metadata={"Date": None})
