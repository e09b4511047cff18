"""Samples: how they are cut from the columns of a batch, how a transform is applied, and where its `rng` comes from."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from h5convert.common.memory import Indices
from h5convert.errors import InvalidArgument
from h5convert.reader import csr

Columns = dict[str, Any]
"""A batch by field: an array with the samples on its first axis, a list for ragged values and text, or more Columns."""

EntryKey = str | int
"""The name of an entry of a sample, or its position in a tuple."""

StackedShape = tuple[int, ...]

SampleTransform = Callable[..., Any]

Rngs = Callable[[int], np.random.Generator]
"""A function that returns the random generator of the k-th sample of a batch."""


class TransformName(NamedTuple):
    """The name of a dataset's transform, for messages about the samples that it made."""

    transform: str
    told: set[EntryKey | None]  # the entries that have had their warning


class Marked:
    """A sample that tells collation which of its entries are ragged, and so must not be stacked.

    `stored_shapes` has, by name or position, None for an entry that holds a ragged or text field as it was read, and
    the shape for a field of fixed shape. Entries that a transform has made are not in it.
    """

    __slots__ = ()
    stored_shapes: Mapping[EntryKey, StackedShape | None] = {}
    made_by: tuple[TransformName, int] | None = None  # a transform, and the sample's index in its dataset


class Sample(Marked, dict[str, Any]):
    """A sample as a dict. If a transform replaces a ragged value, that entry no longer counts as ragged."""

    def __setitem__(self, key: str, value: Any) -> None:
        if is_ragged(self, key) and self.get(key, value) is not value:
            self.stored_shapes = {name: shape for name, shape in self.stored_shapes.items() if name != key}
        dict.__setitem__(self, key, value)

    def update(self, *others: Any, **entries: Any) -> None:
        for key, value in dict(*others, **entries).items():
            self[key] = value

    def __ior__(self, other: Any) -> Self:  # type: ignore[override, misc]
        self.update(other)
        return self


class TupleSample(Marked, tuple[Any, ...]):
    """A sample as a tuple."""


class Collated:
    """A finished batch that stands in for its list of samples. Only a `collate_fn` that unwraps it is given one."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch


def is_ragged(sample: Any, key: EntryKey) -> bool:
    """Return whether an entry of a sample holds a ragged or text field as it was read."""
    return isinstance(sample, Marked) and sample.stored_shapes.get(key, ()) is None


def stored_shape(sample: Any, key: EntryKey) -> StackedShape | None:
    """Return the shape of the stored field with this name or position, if that is the same in all samples."""
    return sample.stored_shapes.get(key) if isinstance(sample, Marked) else None


def entries(sample: Any) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of a mapping, or the positions and values of a sequence."""
    return sample.items() if isinstance(sample, Mapping) else enumerate(sample)


def batch_slices(samples: int, batch_size: int) -> list[slice]:
    """Return the slices that cut this many samples into batches."""
    return [slice(start, start + batch_size) for start in range(0, samples, batch_size)]


def sliced(columns: Columns, part: slice) -> Columns:
    """Return a slice of the samples of a batch."""
    return {
        name: values[part] if type(values) is np.ndarray else _slice(values, part) for name, values in columns.items()
    }


def _slice(values: Any, part: slice) -> Any:
    if isinstance(values, dict):
        return sliced(values, part)
    return csr.rows_of(values, part) if csr.is_sparse(values) else values[part]


def samples_of(columns: Columns, as_tuple: bool) -> list[Any]:
    """Cut the columns of a batch into samples. Their arrays are views of the columns."""
    stored_shapes: dict[EntryKey, StackedShape | None] = {}
    by_field = []
    for position, (name, values) in enumerate(columns.items()):
        key = position if as_tuple else name
        if isinstance(values, dict):
            values = samples_of(values, as_tuple=False)
        elif csr.is_sparse(values):
            values = [csr.rows_of(values, slice(row, row + 1)) for row in range(values.shape[0])]
        elif isinstance(values, list):
            stored_shapes[key] = None
        else:
            stored_shapes[key] = values.shape[1:]
        by_field.append(values)

    samples = []
    for row in zip(*by_field, strict=True):
        sample = TupleSample(row) if as_tuple else Sample(zip(columns, row, strict=True))
        sample.stored_shapes = stored_shapes
        samples.append(sample)
    return samples


def takes_rng(transform: SampleTransform | None) -> bool:
    """Return whether a transform has a parameter named `rng` that no `functools.partial` has filled."""
    if transform is None:
        return False
    try:
        return _takes_rng_cached(transform)
    except TypeError:  # it has no hash, like an instance of a dataclass
        return _takes_rng(transform)


def _takes_rng(transform: SampleTransform) -> bool:
    if isinstance(transform, functools.partial):
        if "rng" in transform.keywords:
            return False
        if hasattr(transform.func, "forward"):
            return _takes_rng(functools.partial(transform.func.forward, *transform.args, **transform.keywords))
    forward = getattr(transform, "forward", None)  # a torch module hands its arguments on to that
    try:
        return "rng" in inspect.signature(forward if callable(forward) else transform).parameters
    except (TypeError, ValueError):  # some built-ins, such as dict, have no signature
        return False


_takes_rng_cached = functools.lru_cache(maxsize=16)(_takes_rng)  # a signature costs more than reading a sample


def name_of(transform: SampleTransform | None) -> str:
    inner = transform.func if isinstance(transform, functools.partial) else transform
    return getattr(inner, "__name__", type(inner).__name__)


def transformed(
    samples: Iterable[Any], indices: list[int], transform: SampleTransform | None, origin: TransformName, rngs: Rngs
) -> Iterator[Any]:
    """Yield what a transform makes of each sample.

    Being a generator, this turns a stray StopIteration into an error.
    """
    if transform is None:
        yield from samples
        return
    with_rng = takes_rng(transform)
    for number, sample in enumerate(samples):
        stored_shapes = sample.stored_shapes if isinstance(sample, Marked) else {}
        ragged = [sample[key] for key, shape in stored_shapes.items() if shape is None]
        result = transform(sample, rng=rngs(number)) if with_rng else transform(sample)
        if result is None:
            raise InvalidArgument(
                f"the transform {origin.transform} returned None for sample {indices[number]}. Have it return the "
                "sample; to leave samples out, use dataset.select(rows)."
            )
        yield _marked(result, stored_shapes, ragged, (origin, indices[number]))


def _marked(
    result: Any,
    stored_shapes: Mapping[EntryKey, StackedShape | None],
    ragged: list[Any],
    made_by: tuple[TransformName, int],
) -> Any:
    """Return the result of a transform with `stored_shapes` set, if it is a plain dict or tuple.

    A transform cannot say which of its entries are ragged, and their names do not tell: it may hand tokens on under
    another name, or decode bytes to an image under the same. So an entry counts as ragged if its value is one of the
    `ragged` values that the transform was given. The others are stacked only if their shapes agree.
    """
    if type(result) is dict:
        result = Sample(result)
    elif type(result) is tuple:
        result = TupleSample(result)
    elif not isinstance(result, Marked):
        return result

    if ragged:
        shapes: dict[EntryKey, StackedShape | None] = {
            key: shape for key, shape in stored_shapes.items() if shape is not None
        }
        handed_on = set(map(id, ragged))
        for key, value in entries(result):
            if id(value) in handed_on:
                shapes[key] = None
        stored_shapes = shapes
    result.stored_shapes = stored_shapes
    result.made_by = made_by
    return result


class _Lent(NamedTuple):
    rngs: Rngs
    samples: int


_lent: ContextVar[_Lent | None] = ContextVar("lent", default=None)


@contextmanager
def lending(rngs: Rngs | None, samples: int) -> Iterator[None]:
    """Make random generators available to our datasets beneath a user's `__getitem__`, which cannot pass them on."""
    if rngs is None:
        yield
        return
    token = _lent.set(_Lent(rngs, samples))
    try:
        yield
    finally:
        _lent.reset(token)


def default_rngs(samples: int, new_rng: Callable[[], np.random.Generator]) -> Rngs:
    """Return the generators that a loader has lent; or else one new generator for all samples, made on first use."""
    lent = _lent.get()
    if lent is not None:
        if lent.samples == samples:
            return lent.rngs
        return lambda _: lent.rngs(0)

    made: list[np.random.Generator] = []

    def shared(_: int) -> np.random.Generator:
        if not made:
            made.append(new_rng())
        return made[0]

    return shared


def remembered(rngs: Rngs | None) -> Rngs | None:
    """Cache each sample's generator, so that all transforms of that sample draw from the same one."""
    return None if rngs is None else functools.cache(rngs)


def rngs_at(rngs: Rngs, places: Indices | list[int]) -> Rngs:
    """Return the generators for a batch whose k-th sample belongs to the sample at `places[k]` of another batch."""
    return lambda number: rngs(int(places[number]))
