"""Finds the split that a source belongs to by its name, and gives each source its key for `ds.split`."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence

from h5convert.common.words import natural

NUMBERS = {"train": 0, "val": 1, "test": 2}  # the same in every output
OTHER = "other"  # the split of a source whose names have no such word
DEV = "dev"  # the name that "val" keeps if the sources call it so, and have no "train"
SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "trainvalid"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT = re.compile("|".join(sorted(SPLITS, key=len, reverse=True)), re.IGNORECASE)


def words_in(name: str) -> list[str]:
    """Split a name into lowercase words: `valX_2` gives "val" and "x"."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def split_word(name: str) -> str:
    """Return the first word for a split in a name such as `x_train`, `test/y` or `valX`, or an empty string."""
    for word in words_in(name) if SPLIT.search(name) else ():
        for candidate in (word, word.removeprefix("x").removeprefix("y"), re.sub(r"(x|y|data|labels?)$", "", word)):
            if candidate in SPLITS:
                return candidate
    return ""


def split_of(folder: str, file: str, root: str) -> str | None:
    """Return the split of a root, or None. The innermost of the names of its group, its file and its folders decides.

    `file` is relative to `folder`, which all sources share. Of that folder only the last name counts, and only if it is
    exactly the word for a split, because projects are often kept under `tests`.
    """
    own = folder.replace("\\", "/").rstrip("/").rpartition("/")[2]
    names = [*([own] if own.lower() in SPLITS else []), *file.split("/"), *root.split("/")]
    for name in filter(SPLIT.search, reversed(names)):
        if splits := set(_splits_in(name)):
            splits -= {"val"} if splits == {"train", "val"} else set()  # `train_val` is what is trained on
            return splits.pop() if len(splits) == 1 else None
    return None


def _splits_in(name: str) -> Iterable[str]:
    words = (split_word(word.removesuffix("set")) for word in words_in(name))
    return (SPLITS[word] for word in words if word)


def split_keys(names: Sequence[str], settled: Mapping[str, str]) -> dict[str, str]:
    """Return the key by which a stable split knows each source, given their paths below the folder that they share.

    The key is the file name, which stays the same wherever files are added. If several files have the same name, the
    topmost gets it, and each other gets as many of its folders as make it unique: `a.h5`, and then `2021/a.h5`. Files
    in `settled` keep the keys that they have.
    """
    keys = {name: settled[name] for name in names if name in settled}
    taken = set(keys.values())
    for name in sorted(set(names) - keys.keys(), key=lambda name: (name.count("/"), natural(name))):
        levels = name.split("/")
        tails = ("/".join(levels[-depth:]) for depth in range(1, len(levels) + 1))
        padded = ("./" * count + name for count in itertools.count(1))
        keys[name] = next(key for key in itertools.chain(tails, padded) if key not in taken)
        taken.add(keys[name])
    return {name: keys[name] for name in names}
