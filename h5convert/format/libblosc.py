"""libblosc2, the C library that the blosc2 package ships with its headers, for use by other packages.

It is loaded without its Python package, which takes far longer to import.
"""

import ctypes
import os
import threading
from importlib.util import find_spec
from pathlib import Path

WIDEST_SHUFFLE = 255  # bytes of an element


def _path() -> str:
    spec = find_spec("blosc2")
    names = ("libblosc2.so", "libblosc2.dylib", "libblosc2.dll")
    shipped = [path for name in names for path in Path(str(spec and spec.origin)).parent.glob(f"*/{name}")]
    if shipped:
        return str(shipped[0])
    from ctypes.util import find_library  # conda installs it beside the other C libraries

    return find_library("blosc2") or names[0]


class _DecoderSettings(ctypes.Structure):
    """`blosc2_dparams`. All members but the first are left at zero, and there is room for later ones."""

    _fields_ = (("nthreads", ctypes.c_int16), ("others", ctypes.c_void_p * 15))


library = ctypes.CDLL(_path())
library.blosc2_init()
library.blosc2_create_dctx.argtypes = [_DecoderSettings]
library.blosc2_create_dctx.restype = ctypes.c_void_p
library.blosc2_free_ctx.argtypes = [ctypes.c_void_p]
library.blosc2_unshuffle.argtypes = [ctypes.c_int32, ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p]


class _BloscDecoder:
    """A decoder of libblosc2, which only one thread may use."""

    def __init__(self) -> None:
        self.address: int = library.blosc2_create_dctx(_DecoderSettings(nthreads=1))
        self.process = os.getpid()
        self._free, self._current_process = library.blosc2_free_ctx, os.getpid  # globals may be gone at exit

    def __del__(self) -> None:
        if self.process == self._current_process():  # a fork may have caught another thread in the middle of a call
            self._free(self.address)


_of_this_thread = threading.local()


def context() -> int:
    """Return this thread's decoder, for `blosc2_decompress_ctx`."""
    own: _BloscDecoder | None = getattr(_of_this_thread, "context", None)
    if own is None or own.process != os.getpid():
        own = _of_this_thread.context = _BloscDecoder()
    return own.address
