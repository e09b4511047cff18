"""Opens HDF5 files read-only, and says in plain words why one does not open."""

import errno
import os
import re
import stat

from h5py import h5f, h5i, h5p

from h5convert.errors import BadSource
from h5convert.hdf5.signature import has_signature
from h5convert.storage.local import Descriptor

HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, NotImplementedError, OverflowError)
"""h5py maps a failure of the library to any of these."""

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)


class Unreadable(Exception):
    """Why a dataset's values cannot be had, and the remedy."""


def open_file(path: str) -> h5f.FileID:
    """Through the low-level API: `h5py.File` would add a third to the scan of a small file."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise BadSource(path, "", "this is not a regular file. HDF5 cannot be read from a pipe or a device.")
        try:
            file = h5f.open(os.fsencode(path), h5f.ACC_RDONLY)
        except OSError as error:
            if "lock" not in str(error) or not any(f"errno = {code}," in str(error) for code in _NO_LOCKS):
                raise
            unlocked = h5p.create(h5p.FILE_ACCESS)  # as on many cluster file systems
            unlocked.set_file_locking(False, ignore_when_disabled=False)
            file = h5f.open(os.fsencode(path), h5f.ACC_RDONLY, unlocked)
    except HDF5_ERRORS as error:
        raise BadSource(path, "", _diagnose(path, error)) from None
    if file.get_intent() & h5f.ACC_RDWR:
        close_file(file)
        raise BadSource(path, "", "this process has it open for writing. Close it first.")
    return file


def close_file(file: h5f.FileID) -> None:
    """With all that was opened through it, which a traceback may still refer to."""
    kinds = h5f.OBJ_LOCAL | h5f.OBJ_GROUP | h5f.OBJ_DATASET | h5f.OBJ_ATTR | h5f.OBJ_DATATYPE
    for each in (*h5f.get_obj_ids(file, kinds), file):
        while each.valid:
            h5i.dec_ref(each)


def detail(error: BaseException) -> str:
    """The part of HDF5's message that says what happened."""
    message = str(error.args[-1]) if error.args else repr(error)
    match = re.search(r"^(?:Unable to|Can't) [^(]*\((.*)\)$", message, re.DOTALL)
    return match[1] if match else message


def _diagnose(path: str, error: BaseException) -> str:
    message = str(error)
    if "unable to lock file" in message:
        return "another process has it open for writing. Wait until it has closed the file."
    if "already open for write" in message:
        return (
            "another process has it open for writing, or crashed while it had. "
            "Wait for the writer; if there is none, repair the file with `h5clear -s`."
        )
    if match := re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", message):
        return f"the file is truncated: it has {int(match[1]):,} of {int(match[2]):,} bytes. Copy or download it again."
    try:
        with open(path, "rb") as file:
            head = file.read(64)
        if has_signature(Descriptor(path)):
            return f"the file is damaged ({detail(error)}). Restore it from a copy."
    except OSError as cause:
        return f"the file cannot be read: {cause.strerror}."
    if not head:
        return "the file is empty. Copy or download it again."
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data. Run `git lfs pull`."
    for start, kind in ((b"\x0e\x03\x13\x01", "HDF4"), (b"CDF", "netCDF-3"), (b"MATLAB 5", "MATLAB v5")):
        if head.startswith(start):
            return f"this is {kind}, not HDF5. Save it in a format that is based on HDF5."
    return "this is not an HDF5 file: it has no HDF5 signature. Check where it came from."


def beside(file: str, name: str, variable: str) -> list[str]:
    """Where HDF5 looks for a file that another one names, in order. `variable` may hold more folders."""
    folder = os.path.dirname(file)
    absolute = [name] if os.path.isabs(name) else []
    name = os.path.basename(name) if absolute else name
    prefixes = [prefix.replace("${ORIGIN}", folder) for prefix in os.environ.get(variable, "").split(os.pathsep)]
    folders = [*filter(None, prefixes), folder, os.getcwd(), os.path.dirname(os.path.realpath(file))]
    return list(dict.fromkeys(absolute + [os.path.abspath(os.path.join(each, name)) for each in folders]))
