"""The split, if any, that a name says its data belongs to."""

import re
from collections.abc import Iterable

NUMBERS = {"train": 0, "val": 1, "test": 2}  # the same in every output
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT = re.compile("|".join(sorted(SPLITS, key=len, reverse=True)), re.IGNORECASE)


def words_in(name: str) -> list[str]:
    """`valX_2` has val and x."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def split_word(name: str) -> str:
    """The first word for a split in a name such as `x_train`, `test/y` or `valX`."""
    for word in words_in(name) if SPLIT.search(name) else ():
        for candidate in (word, word.removeprefix("x").removeprefix("y"), re.sub(r"(x|y|data|labels?)$", "", word)):
            if candidate in SPLITS:
                return candidate
    return ""


def split_of(folder: str, file: str, root: str) -> str | None:
    """That of a root, in a file of this name below the folder that all sources share. The innermost name decides.

    Of that folder only the last name counts, and only if it is a split alone: projects are often kept under `tests`.
    """
    own = folder.replace("\\", "/").rstrip("/").rpartition("/")[2]
    names = [*([own] if own.lower() in SPLITS else []), *file.split("/"), *root.split("/")]
    for name in filter(SPLIT.search, reversed(names)):
        if splits := set(_splits_in(name)):
            return splits.pop() if len(splits) == 1 else None
    return None


def _splits_in(name: str) -> Iterable[str]:
    words = (split_word(word.removesuffix("set")) for word in words_in(name))
    return (SPLITS[word] for word in words if word)
