"""Pairs files by the parts of their names that vary, so that `image_7.h5` goes with `mask_7.h5`."""

import os
import re
from collections.abc import Iterator, Sequence
from itertools import combinations

from h5convert.model.splits import SPLIT

_TOKEN = re.compile(r"[0-9]+|[A-Z]?[^\W\dA-Z_]+|[A-Z]+")
_MOST_RESTORED = 2  # numbers that are the same on one side only because it lacks some files
_MOST_CONSTANTS = 6  # that are tried for that


_Key = tuple[str, ...]


def partners_by_key(sources: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Return the partner among `others` of each source that has one. The result is empty if the names share no key."""
    shared = len(os.path.commonprefix([*sources, *others]).rpartition("/")[0])  # noqa: RUF071 (they may be URLs)
    sides = [[_tokens(file[shared:]) for file in files] for files in (sources, others)]
    # A word that every name on one side has says what that side is, and not which file.
    roles = {word for side in sides for word in set(side[0]).intersection(*side) if not word.isdecimal()}
    ours, theirs = ([tuple(token for token in name if token not in roles) for name in side] for side in sides)
    best: dict[str, str] = {}
    their_keyings = [dict(zip(keys, others, strict=True)) for keys in _keyings(theirs)]
    for keys in _keyings(ours):
        for by_key in their_keyings:
            pairs = {source: by_key[key] for source, key in zip(sources, keys, strict=True) if key in by_key}
            if len(pairs) > len(best):
                best = pairs
            if len(best) == min(len(sources), len(others)):
                return best
    return best


def _tokens(name: str) -> _Key:
    """Split a name into lowercase words and numbers, without its suffix and without leading zeros."""
    spaced = SPLIT.sub(r" \g<0> ", os.path.splitext(name)[0])
    return tuple(token.lower().lstrip("0") or "0" for token in _TOKEN.findall(spaced))


def _keyings(names: Sequence[_Key]) -> Iterator[list[_Key]]:
    """Yield ways to give each name a key of its own.

    The first drops every token that all names share. Later ones keep a few, since a number may be constant on one side
    only because that side lacks some files.
    """
    shortest = min(map(len, names))
    places = range(-shortest if shortest < max(map(len, names)) else 0, shortest)
    constant = [place for place in places if all(name[place] == names[0][place] for name in names)]
    for count in range(_MOST_RESTORED + 1):
        for restored in combinations(constant[-_MOST_CONSTANTS:], count):
            gone = set(constant).difference(restored)
            keys = [
                tuple(token for at, token in enumerate(name) if at not in gone and at - len(name) not in gone)
                for name in names
            ]
            if len(set(keys)) == len(keys):
                yield keys
