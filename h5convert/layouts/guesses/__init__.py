"""Guesses for files that declare nothing. A new one is a function of `Contents`, and a line in a list."""

from collections.abc import Callable

from h5convert.layouts.guesses import axes, episodes, families, files, leftovers, pairs
from h5convert.layouts.guesses.contents import Contents
from h5convert.layouts.layout import Confidence, Layout

Rule = Callable[[Contents], list[Layout]]
"""Gives the layouts that fit, the likeliest first. Its docstring gives its reason."""

# These look at names and shapes alone, and check every conversion by the defaults. The more specific come first.
RULES: tuple[Rule, ...] = (
    episodes.compressed_rows,
    pairs.paired_datasets,
    families.alike_members,
    files.paired_files,
    families.renamed_in_each_file,
    axes.labelled_volumes,
    axes.labels_along_last_axis,
    axes.labels_in_a_row,
    episodes.off_by_one,
    leftovers.tables_of_one_kind,
)

# Flat rows are valid for these too, so only `inspect` asks them. They may read values.
REFINEMENTS: tuple[Rule, ...] = (
    episodes.boundaries,
    episodes.flags,
    axes.trajectories,
    axes.file_per_sample,
)


def guess(contents: Contents) -> list[Layout]:
    """The layouts of the first rule that is certain; or else all that are possible."""
    possible = []
    for rule in RULES:
        layouts = rule(contents)
        if layouts and layouts[0].confidence is Confidence.CERTAIN:
            return layouts
        possible += layouts
    return possible


def refine(contents: Contents) -> list[Layout]:
    return [layout for rule in REFINEMENTS for layout in rule(contents)]
