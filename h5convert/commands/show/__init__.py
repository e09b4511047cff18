"""`h5convert show`: describes some samples in words, and draws them on a contact sheet."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from h5convert import storage
from h5convert.commands.show.panels import Card, card_of
from h5convert.commands.show.words import describe, value_names
from h5convert.errors import InvalidArgument, Refused
from h5convert.events import Listener
from h5convert.reader.datasets.shards import ShardDataset

_PRINTED = 4  # by default; with a few fields each, they fill a screen
_DRAWN = 12
_MOST_DRAWN = 300  # a sheet of more takes minutes, and is too large to look at
_POSITIONS = ["_segment", "_row"]


def show_samples(
    out: str,
    samples: int | None,
    png: str | None,
    listener: Listener,
    fields: Sequence[str] | None = None,
    spread: bool = False,
) -> dict[str, Any]:
    """Describe some samples, as `show --json` prints them. They are the first ones or, with `spread`, evenly spaced."""
    if samples is None:
        samples = _PRINTED if png is None else _DRAWN
    if samples < 1:
        raise InvalidArgument(f"-n must be at least 1, not {samples}.")
    location = storage.location_of(out)
    out = storage.without_secrets(out)
    dataset = ShardDataset(location, fields, cache=False, split="all")  # a cache fetches far more than a few samples
    indices = _indices(len(dataset), samples, spread)
    if png is not None:
        _check_sheet(png, len(indices))

    names = value_names(dataset, listener)
    places = ShardDataset(location, _POSITIONS, cache=False, split="all")
    shown = []
    cards = []
    listener.begin("reading", len(indices), "sample")
    for index in indices:  # one at a time, since a sample may be a whole volume
        sample = dataset[index]
        described = {name: describe(value, names.get(name)) for name, value in sample.items()}
        shown.append({"index": index, "origin": _origin(places, index), "fields": described})
        if png is not None:
            cards.append(card_of(index, sample, described, names))
        listener.advance(1)
    if png is not None:
        _save_sheet(cards, f"{out}: {len(cards):,} of {len(dataset):,} samples", png, listener)
    return {"out": out, "samples": len(dataset), "shown": shown, "png": png}


def _indices(total: int, wanted: int, spread: bool) -> list[int]:
    taken = min(total, wanted)
    if spread:
        return [number * total // taken for number in range(taken)]
    return list(range(taken))


def _origin(places: ShardDataset, index: int) -> str:
    place = places[index]
    segment = places.segments[int(place["_segment"])]
    parts = [segment.file]
    if segment.path != "/":
        parts.append(segment.path)
    if len(places.segments) < len(places):  # or else each sample is a whole segment
        parts.append(f"row {int(place['_row']):,}")
    return ", ".join(parts)


def _check_sheet(png: str, samples: int) -> None:
    if not find_spec("matplotlib"):
        raise Refused("--png needs matplotlib, which is not installed. Run: pip install 'h5convert[plot]'")
    if not png.lower().endswith(".png"):
        raise InvalidArgument(f"--png {png!r}: the name must end in .png, so that no other file is written over.")
    if samples > _MOST_DRAWN:
        raise InvalidArgument(f"a contact sheet holds {_MOST_DRAWN} samples at most. Give a lower -n.")


def _save_sheet(cards: list[Card], title: str, png: str, listener: Listener) -> None:
    from h5convert.commands.show.sheet import draw_sheet  # which loads matplotlib

    picture = draw_sheet(cards, title, listener)
    location = storage.location_of(png)
    try:
        storage.of(location).put(location, picture)
    except OSError as error:
        raise Refused(f"{png}: it cannot be written: {error.strerror or error}. Give another --png.") from None
