"""What the kernel is built from: numba's decorators, raw memory, and the C library of the blosc2 package."""

import ctypes
import functools
import inspect
from collections.abc import Callable
from importlib import resources
from typing import Annotated, Any, TypeVar

import numba
import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic

from h5convert.common.digests import digest
from h5convert.common.memory import Array, Indices
from h5convert.format import libblosc

RawAddress = int
Pointer = Any  # indexed like an array, with no check of bounds

int64: Callable[[Any], int] = np.int64  # type: ignore[assignment]
"""Widens a number that was loaded. numba would keep it unsigned, and make a float of its sum with a signed one."""

Vector = Annotated[Indices, types.Array(types.int64, 1, "C", readonly=True)]
Cube = Annotated[Indices, types.Array(types.int64, 3, "C", readonly=True)]
ByteArray = Annotated[Array, types.Array(types.uint8, 1, "C", readonly=True)]  # the kernel writes through addresses

Compilable = TypeVar("Compilable", bound=Callable[..., Any])

_MODULES = (each for each in resources.files(__package__).iterdir() if each.name.endswith(".py"))
_SOURCES = digest(b"".join(sorted(each.read_bytes() for each in _MODULES)))[:12]
_BYTES = ir.IntType(8).as_pointer()


def compiled(function: Compilable) -> Compilable:
    """Compile a function that only other compiled functions call."""
    return numba.njit(function, error_model="numpy")  # type: ignore[no-any-return]


def entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that Python calls, or load it from numba's cache. It runs without the GIL.

    Its parameters must be annotated with `int` or with a type of array above. It must follow all that it calls.
    """
    annotations = (each.annotation for each in inspect.signature(function).parameters.values())
    signature = tuple(types.int64 if each is int else each.__metadata__[0] for each in annotations)
    function.__qualname__ += f"_{_SOURCES}"  # or the cache would miss a change in a module that this one calls
    decorate: Any = functools.partial(numba.njit, [signature], nogil=True, error_model="numpy")
    try:
        return decorate(cache=True)(function)  # type: ignore[no-any-return]
    except (RuntimeError, OSError):  # no folder can be written
        return decorate()(function)  # type: ignore[no-any-return]


# Raw memory


_instruction: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


@_instruction
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.uint32)[k]` is the k-th such number from that address on."""
    result = types.CPointer(dtype.dtype)
    return result(types.int64, dtype), lambda context, builder, _, args: builder.inttoptr(
        args[0], context.get_value_type(result)
    )


@_instruction
def copy_bytes(typing: Any, target: Any, source: Any, size: Any) -> Any:
    """C's memcpy. With a small constant size, it compiles to one load and one store."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTES, _BYTES, args[2].type])
        builder.call(memcpy, [*(builder.inttoptr(each, _BYTES) for each in args[:2]), args[2], ir.IntType(1)(0)])

    return types.void(types.int64, types.int64, types.int64), generate


@_instruction
def prefetch(typing: Any, address: Any) -> Any:
    """Have the CPU fetch a line of memory into its cache. Any address is safe."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        number = ir.IntType(32)
        declared = ir.FunctionType(ir.VoidType(), [_BYTES, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], declared)
        builder.call(function, [builder.inttoptr(args[0], _BYTES), number(0), number(2), number(1)])  # to read, as data

    return types.void(types.int64), generate


@_instruction
def shift_right(typing: Any, bits: Any, count: Any) -> Any:
    """Shift an int64 to the right, and fill it with zeros. `>>` would repeat its sign."""
    return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.lshr(*args)


def _atomic(operation: str) -> Callable[..., Any]:
    """Return a function (address, number) that changes an int64 which threads share, and returns its old value."""

    def define(typing: Any, address: Any, number: Any) -> Any:
        return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.atomic_rmw(
            operation, builder.inttoptr(args[0], args[1].type.as_pointer()), args[1], "acq_rel"
        )

    return _instruction(define)


atomic_add = _atomic("add")
atomic_swap = _atomic("xchg")


# libblosc2


def _from_blosc(name: str, *arguments: Any) -> Callable[..., int]:
    """Declare a function that returns an int32. It is linked by name, because cached code cannot hold an address."""
    binding.add_symbol(f"h5convert_{name}", ctypes.cast(getattr(libblosc.library, name), ctypes.c_void_p).value)
    return types.ExternalFunction(f"h5convert_{name}", types.int32(*arguments))  # type: ignore[no-any-return]


blosc_decompress = _from_blosc("blosc2_decompress_ctx", types.int64, types.int64, types.int32, types.int64, types.int32)
"""(context, source, its size, target, its room). It returns the decoded size, or a negative number."""

blosc_unshuffle = _from_blosc("blosc2_unshuffle", types.int32, types.int32, types.int64, types.int64)
"""(width of an element, size, source, target). It returns a negative number if it fails."""
