"""The life of one worker process."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
import warnings
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Buffers
from h5convert.errors import H5ConvertWarning
from h5convert.reader.loader.jobs import Job, LoaderError
from h5convert.reader.loader.making import BatchMaker, global_seeds
from h5convert.reader.loader.transport import Parcel, ParcelPacker
from h5convert.storage.shared_memory import SharedMemory

_WATCH_SECONDS = 0.5  # between two looks at whether the parent lives
_SPARE_BUFFERS = 8


class JobTicket(NamedTuple):
    """The job itself lies pickled in the shared buffer. A long message could block the loop's end of the pipe."""

    buffer: int  # the number of the shared buffer, which the batches are to fill
    job_bytes: int


class Failure(NamedTuple):
    """An exception on its way to the loop."""

    pickled: bytes
    traceback: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return Failure(pickled, "".join(traceback.format_exception(error)).rstrip())

    def error(self) -> BaseException:
        """The same exception if it survives pickling, with the worker's traceback as a note."""
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            return LoaderError(f"a worker of ShardLoader failed:\n{self.traceback}")
        error.add_note(f"In a worker of ShardLoader:\n{self.traceback}")
        return error


def serve(connection: Connection, maker: BatchMaker, buffers: list[SharedMemory], parent_has_torch: bool) -> None:
    """Answer each JobTicket with a Parcel or a Failure, until the parent goes or stops us."""
    gc.freeze()  # to collect what a fork inherited would copy its pages, and run the parent's destructors here
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is for the loop to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the handlers of the training framework
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    glue = None
    if parent_has_torch or sys.modules.get("torch"):
        glue = import_module("h5convert.reader.torch.output")
        glue.use_one_thread()
    private = Buffers(_SPARE_BUFFERS)
    unsent = _collecting_our_warnings()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request: JobTicket = connection.recv()
            memory = buffers[request.buffer]
            job = pickle.loads(memory.view(request.job_bytes)[: request.job_bytes])
            answer = _answer(job, maker, ParcelPacker(memory), private, glue)
            if unsent and isinstance(answer, Parcel):
                answer = answer._replace(warnings=tuple(unsent))
                unsent.clear()
            connection.send(answer)


def _collecting_our_warnings() -> list[str]:
    """The list that they go to from now on, since a worker's own output is often not seen."""
    collected: list[str] = []
    show = warnings.showwarning

    def collect(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if issubclass(category, H5ConvertWarning):
            collected.append(str(message))
        else:
            show(message, category, *place, **more)

    warnings.showwarning = collect
    return collected


def _answer(job: Job, maker: BatchMaker, packer: ParcelPacker, private: Buffers, glue: Any) -> Parcel | Failure:
    try:
        if not maker.only_gathers:  # then a job is one batch
            _seed_globals(job, glue)
        # A batch_transform may keep what it is given, so it gets no memory that we would write over.
        allocate = private if maker.batch_transform else packer.allocate
        return packer.pack(maker.make(job, allocate), glue.reduce_tensor if glue else None)
    except Exception as error:
        return Failure.of(error)


def _seed_globals(job: Job, glue: Any) -> None:
    for_python, for_numpy, for_torch = global_seeds(job.seed, job.epoch, job.positions[0])
    random.seed(for_python)
    np.random.seed(divmod(for_numpy, 2**32))
    if glue:
        glue.seed(for_torch)


def _die_with_parent(first_parent: int) -> None:
    """The end of the pipe is no sure sign: other children of the parent may hold it open, and a job may be long."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == first_parent:
        parent.join(_WATCH_SECONDS)
    os._exit(1)
