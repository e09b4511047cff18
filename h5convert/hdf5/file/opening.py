"""Opens HDF5 files read-only, and says in plain words why one does not open."""

import errno
import os
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from h5py import h5f, h5fd, h5i, h5p
from h5py._objects import ObjectID

from h5convert import storage
from h5convert.errors import BadSource
from h5convert.hdf5.file import remote
from h5convert.storage import spool
from h5convert.storage.base import OpenFile, Stamp
from h5convert.storage.content import has_signature
from h5convert.storage.ranges import RemoteFile

HDF5_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, NotImplementedError, OverflowError)
"""h5py maps a failure of the library to any of these."""

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)  # the last is what Lustre and GPFS say
_OTHER_FORMATS = {  # by their first bytes, each with the way from it to HDF5
    b"\x0e\x03\x13\x01": ("HDF4", "Convert it with h4toh5"),
    b"CDF": ("netCDF-3", "Convert it with `nccopy -k nc4 IN OUT`"),
    b"MATLAB 5": ("MATLAB v5", "Save it with save(file, '-v7.3')"),
}


OpenObject = Callable[[str, Stamp], RemoteFile]
"""A function that opens one version of an object in a bucket."""


class Unreadable(Exception):
    """A dataset's values cannot be read.

    The message has the cause and the remedy, and a `passing` cause may go away by itself.
    """

    def __init__(self, cause: str, passing: bool = False) -> None:
        super().__init__(cause)
        self.passing = passing


def not_from_a_bucket(what: str) -> Unreadable:
    return Unreadable(f"{what}, which HDF5 can open only on a file system. Download both files, and convert the copy")


class Locking(NamedTuple):
    """HDF5's two settings for file locks."""

    enabled: bool
    best_effort: bool


_UNLOCKED = Locking(enabled=False, best_effort=False)
_EVERY_LOCKING = (_UNLOCKED, Locking(True, False), Locking(True, True), Locking(False, True))


class SourceFile(NamedTuple):
    """An open HDF5 file."""

    location: str
    handle: h5f.FileID
    locking: Locking | None = None  # None for HDF5's default
    stamp: Stamp | None = None  # of an object: every read is of this version
    stream: remote.ObjectStream | None = None  # through which HDF5 reads an object
    copy: str = ""  # or else the path of the object's copy in the spool

    @property
    def user_block(self) -> int:
        return int(self.handle.get_create_plist().get_userblock())

    def close(self) -> None:
        """Close the file and every object that was opened through it, since a traceback may still refer to those."""
        if not self.handle.valid:
            return
        for each in (*self.open_objects(), self.handle):
            while each.valid:
                h5i.dec_ref(each)
        if self.stream:
            self.stream.close()

    def open_objects(self) -> list[ObjectID]:
        kinds = h5f.OBJ_LOCAL | h5f.OBJ_GROUP | h5f.OBJ_DATASET | h5f.OBJ_ATTR | h5f.OBJ_DATATYPE
        return list(h5f.get_obj_ids(self.handle, kinds))


def open_source(location: str, stamp: Stamp | None = None, opener: OpenObject | None = None) -> SourceFile:
    """Open an HDF5 file, or raise BadSource.

    An object in a bucket is read in the version that `stamp` names, if it is given.
    """
    if not storage.of(location).has_paths:
        return _open_object(location, stamp or storage.stamp(location), opener)
    if not os.path.isfile(location) and os.path.exists(location):
        raise BadSource(location, "", "this is not a regular file. HDF5 cannot be read from a pipe or a device.")
    try:
        source = _open_path(location)
    except HDF5_ERRORS as error:
        raise _diagnose(location, error) from None
    if source.handle.get_intent() & h5f.ACC_RDWR:
        source.close()
        raise BadSource(location, "", "this process has it open for writing. Close it first.", passing=True)
    return source


def _open_path(path: str) -> SourceFile:
    """Open a local file through the low-level API. `h5py.File` would add a third to the time of scanning a
    small file.
    """
    try:
        return SourceFile(path, h5f.open(os.fsencode(path), h5f.ACC_RDONLY))
    except OSError as error:
        if "lock" in str(error) and error_number(error) in _NO_LOCKS:  # as on many cluster file systems
            return _open_with(path, _UNLOCKED)
        if not _has_other_locking(error):
            raise
    # This process has the file open already, and HDF5 shares it only with the same settings.
    for locking in _EVERY_LOCKING[:-1]:
        try:
            return _open_with(path, locking)
        except OSError as error:
            if not _has_other_locking(error):
                raise
    return _open_with(path, _EVERY_LOCKING[-1])


def _has_other_locking(error: OSError) -> bool:
    return "file locking" in str(error) and "don't match" in str(error)


def _open_with(path: str, locking: Locking) -> SourceFile:
    access = h5p.create(h5p.FILE_ACCESS)
    access.set_file_locking(locking.enabled, ignore_when_disabled=locking.best_effort)
    return SourceFile(path, h5f.open(os.fsencode(path), h5f.ACC_RDONLY, access), locking)


def _open_object(url: str, stamp: Stamp | None, opener: OpenObject | None) -> SourceFile:
    if stamp is None:
        raise BadSource(url, "", "there is no such object.")
    if copy := spool.copy_of(url, stamp):
        try:
            return _open_with(copy, _UNLOCKED)._replace(location=url, locking=None, stamp=stamp, copy=copy)
        except HDF5_ERRORS as error:
            raise _diagnose(url, error, storage.open_file(copy)) from None
    file = (opener or remote.open_object)(url, stamp)
    stream = remote.ObjectStream(url, file)
    access = h5p.create(h5p.FILE_ACCESS)
    try:
        access.set_fileobj_driver(h5fd.fileobj_driver, stream)
        source = SourceFile(url, h5f.open(os.fsencode(url), h5f.ACC_RDONLY, access), stamp=stamp, stream=stream)
        stream.is_open = True
    except HDF5_ERRORS as error:
        raise _diagnose(url, error, file) from None
    finally:
        access.close()  # a traceback could keep it, and with it a Python object, until HDF5 shuts down
        if not stream.is_open:
            stream.close()
    return source


# HDF5 reports a cause in words alone, so these few functions have to read them.


def detail(error: BaseException) -> str:
    """Return the part of HDF5's message that says what happened."""
    message = str(error.args[-1]) if error.args else repr(error)
    match = re.search(r"^(?:Unable to|Can't) [^(]*\((.*)\)$", message, re.DOTALL)
    return match[1] if match else message


def error_number(error: BaseException) -> int | None:
    """Return the errno of the system call behind a failure of HDF5, or None."""
    match = re.search(r"errno = (\d+),", str(error))
    if not match or int(match[1]) == 0:
        return None
    return int(match[1])


def damage(file: str, path: str, error: BaseException) -> BadSource:
    """Return the error to raise when HDF5 fails on the metadata of an open file."""
    number = error_number(error)
    if number:
        return BadSource(file, path, f"it cannot be read: {os.strerror(number)}.", passing=True)
    if "bad version number" in str(error):
        cause = f"it is damaged, or too new for this HDF5 ({detail(error)}). Upgrade h5py, or restore the file."
        return BadSource(file, path, cause)
    return BadSource(file, path, f"it is damaged ({detail(error)}). Restore the file from a copy.")


def _inaccessible(location: str, error: OSError) -> BadSource:
    cause = str(error.strerror or error).rstrip(".")
    return BadSource(location, "", f"the file cannot be read: {cause}.", passing=True)


def _diagnose(location: str, error: BaseException, file: OpenFile | None = None) -> BadSource:
    """Return the error to raise when a file does not open."""
    busy = _why_busy(error)
    if busy:
        return BadSource(location, "", busy, passing=True)
    number = error_number(error)
    if number:
        return _inaccessible(location, OSError(number, os.strerror(number)))
    try:
        return BadSource(location, "", _what_is_wrong(file or storage.open_file(location), error))
    except OSError as cause:
        return _inaccessible(location, cause)
    except EOFError:
        return BadSource(location, "", "the file is shrinking. Wait until it is at rest.", passing=True)


def _why_busy(error: BaseException) -> str | None:
    message = str(error)
    if "unable to lock file" in message:
        return "another process has it open for writing. Wait until it has closed the file."
    if "already open for write" in message:
        return (
            "another process has it open for writing, or crashed while it had. "
            "Wait for the writer; if there is none, repair the file with `h5clear -s`."
        )
    if re.search(r"(don't|doesn't) match|not the same for file that is already open", message):
        return f"this process has it open with other settings ({detail(error)}). Close it first."
    return None


def _what_is_wrong(file: OpenFile, error: BaseException) -> str:
    match = re.search(r"truncated file: eof = (\d+).*stored_eof = (\d+)", str(error))
    if match:
        return f"the file is truncated: it has {int(match[1]):,} of {int(match[2]):,} bytes. Copy or download it again."
    if not file.size():
        return "the file is empty. Copy or download it again."
    if has_signature(file):
        return f"the file is damaged ({detail(error)}). Restore it from a copy."
    head = file.read(0, min(64, file.size()))
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the data. Run `git lfs pull`."
    for start, (kind, remedy) in _OTHER_FORMATS.items():
        if head.startswith(start):
            return f"this is {kind}, not HDF5. {remedy}."
    return "this is not an HDF5 file: it has no HDF5 signature. Check where it came from."


def audit_opens() -> None:
    """Make `h5py.File` raise the same audit event as Python's `open`, so that we can see which files a
    transform reads.
    """
    open_in_c = h5f.open

    def audited(name: bytes, flags: int = h5f.ACC_RDWR, fapl: Any = None) -> h5f.FileID:
        sys.audit("open", name, None, os.O_RDWR if flags & h5f.ACC_RDWR else os.O_RDONLY)
        return open_in_c(name, flags, fapl)

    h5f.open = audited
