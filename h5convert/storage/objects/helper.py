"""Requests from forked processes.

obstore's threads do not survive a fork: once a process has made a request, its forked children hang on theirs. Any
code in the parent may have made one. So such a child starts a fresh interpreter, and has that make its requests.
Each thread has a socket of its own to the helper, which ends as soon as the child does.
"""

import contextlib
import os
import pickle
import socket
import struct
import subprocess
import sys
import threading
import weakref
from typing import Any

from h5convert.errors import InvalidArgument
from h5convert.storage import expects_forks
from h5convert.storage.machine import was_forked
from h5convert.storage.objects.requests import Call, Cause, Reply, RequestFailed, Runner
from h5convert.storage.objects.settings import Settings

_SIZES = struct.Struct("<QQ")  # of a message's pickled value, and of its body
_SOCKET_BUFFER = 4 << 20  # fewer switches between the two processes, where the kernel grants it
_START = "import sys; sys.path[:] = sys.argv[2:]; from {} import serve; serve(int(sys.argv[1]))"

_obstore_is_inherited = "obstore" in sys.modules and was_forked()  # the fork may have come before this import
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _after_fork() -> None:
    global _obstore_is_inherited
    _obstore_is_inherited = "obstore" in sys.modules
    for inherited in list(_sockets):
        inherited.close()  # or the parent's helper would outlive it


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def new_runner(settings: Settings) -> Runner:
    """Return a client, or a helper process if obstore cannot be used safely in this process."""
    if _obstore_is_inherited or (expects_forks() and hasattr(os, "fork") and "obstore" not in sys.modules):
        return Helper(settings)
    from h5convert.storage.objects.client import Client

    return Client(settings)


class Helper:
    """Sends requests to a freshly started Python process, which makes them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._process: subprocess.Popen[bytes] | None = None
        self._control = self._start()
        self._idle: list[socket.socket] = []
        self._starting = threading.Lock()

    def run(self, call: Call) -> Reply:
        try:
            line = self._take_line()
            _send(line, call)
            value, body = _receive(line)
        except (ConnectionError, EOFError):
            raise RequestFailed(Cause.PASSING, "the process that makes our requests ended") from None
        self._idle.append(line)
        if isinstance(value, Exception):
            raise value
        return Reply(value, body)

    def _take_line(self) -> socket.socket:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        ours, theirs = _socket_pair()
        with theirs, self._starting:
            if self._process is None or self._process.poll() is not None:
                self._control = self._start()
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        return ours

    def _start(self) -> socket.socket:
        ours, theirs = _socket_pair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-c", _START.format(__name__), str(theirs.fileno()), *_import_path()],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for its owner, who may still have a lease to give up
            )
        try:
            _send(ours, self._settings)
        except (pickle.PicklingError, AttributeError, TypeError):
            raise InvalidArgument(
                f"{self._settings.root}: worker processes need storage options that can be pickled. "
                "Define the credential provider at the top of a module."
            ) from None
        return ours


def _import_path() -> list[str]:
    """Return `sys.path` with the folder of this package added, which an editable install may not have put there."""
    package = os.path.dirname(sys.modules["h5convert"].__path__[0])
    return [*map(str, sys.path), package]


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.settimeout(None)
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER)
        _sockets.add(end)
    return pair


def _send(line: socket.socket, value: object, body: bytes | memoryview = b"") -> None:
    pickled = pickle.dumps(value)
    line.sendall(_SIZES.pack(len(pickled), len(body)) + pickled)
    if body:
        line.sendall(body)


def _receive(line: socket.socket) -> tuple[Any, memoryview]:
    value_size, body_size = _SIZES.unpack(_receive_exactly(line, _SIZES.size))
    value = pickle.loads(_receive_exactly(line, value_size))
    return value, memoryview(_receive_exactly(line, body_size))


def _receive_exactly(line: socket.socket, size: int) -> bytes:
    pieces = []
    while size:
        piece = line.recv(size, socket.MSG_WAITALL)
        if not piece:
            raise EOFError
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)  # no copy, if it came in one piece


def serve(descriptor: int) -> None:
    """Run the helper process: answer requests on each socket that the owner sends, until the owner ends."""
    from h5convert.storage.objects.client import Client

    control = socket.socket(fileno=descriptor)
    with contextlib.suppress(ConnectionError, EOFError):
        client = Client(_receive(control)[0])
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            line = socket.socket(fileno=descriptors[0])
            threading.Thread(target=_answer, args=(client, line), daemon=True).start()
    os._exit(0)  # at once: a write of a dead process must not go on


def _answer(client: Runner, line: socket.socket) -> None:
    with line, contextlib.suppress(ConnectionError, EOFError):
        while True:
            call = _receive(line)[0]
            try:
                reply = client.run(call)
            except Exception as error:
                reply = Reply(error)
            _send(line, reply.value, reply.body)
            del reply  # its body may be large, and the next call far off
