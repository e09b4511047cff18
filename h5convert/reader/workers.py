"""The worker processes of `ShardLoader(workers=N)`. They last from pass to pass, and make batches in shared memory."""

import contextlib
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import random
import signal
import sys
import threading
import traceback
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import numpy as np

from h5convert.common.memory import Buffers
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader.jobs import BackEnd, BatchMaker, Job, LoaderError, Promise, global_seeds
from h5convert.reader.transport import Parcel, ParcelPacker, unpack_copies, unpack_in_place
from h5convert.storage.maps import SharedMemory

_PATIENCE_SECONDS = 1.0  # between two looks at whether a silent worker lives

_WATCH_SECONDS = 0.5  # between two looks at whether the parent lives
_SPARE_BUFFERS = 8


class JobTicket(NamedTuple):
    """Tells a worker that a job lies pickled in a shared buffer. A longer message could block the loop's pipe."""

    buffer: int  # the number of the shared buffer, which the batches are to fill
    job_bytes: int


class Failure(NamedTuple):
    """An exception from a worker, on its way to the loop."""

    pickled: bytes
    traceback: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        pickled = b""
        with contextlib.suppress(Exception):
            pickled = pickle.dumps(error)
        return Failure(pickled, "".join(traceback.format_exception(error)).rstrip())

    def error(self) -> BaseException:
        """Return the worker's exception, with its traceback as a note; or a LoaderError, if it cannot be unpickled."""
        try:
            error: BaseException = pickle.loads(self.pickled)
        except Exception:
            return LoaderError(f"a worker of ShardLoader failed:\n{self.traceback}")
        error.add_note(f"In a worker of ShardLoader:\n{self.traceback}")
        return error


@dataclass
class _Ticket:
    """A job that a worker has been given."""

    buffer: int
    outcome: list[Any] | Failure | None = None


class _Worker:
    """The loop's handle on one worker process, which answers its jobs in the order in which it got them."""

    def __init__(self, process: BaseProcess, connection: Connection, buffers: list[SharedMemory]) -> None:
        self.process = process
        self.connection = connection
        self._buffers = buffers
        self._free = list(range(len(buffers)))  # a stack, so that few buffers are ever touched
        self._waiting: deque[_Ticket] = deque()
        self._copies = Buffers(2)

    def submit(self, job: Job) -> _Ticket:
        while len(self._waiting) >= LIMITS.jobs_per_worker:  # jobs of an abandoned pass, or of a second one
            self._receive()
        ticket = _Ticket(self._free.pop())
        pickled = pickle.dumps(job)
        self._buffers[ticket.buffer].view(len(pickled))[: len(pickled)] = pickled
        try:
            self.connection.send(JobTicket(ticket.buffer, len(pickled)))
        except ConnectionError:
            raise self._death() from None
        self._waiting.append(ticket)
        return ticket

    def outcome_of(self, ticket: _Ticket) -> list[Any] | Failure:
        while ticket.outcome is None:
            self._receive()
        outcome = ticket.outcome
        ticket.outcome = None  # or the ticket would keep the shared buffer lent
        return outcome

    def _receive(self) -> None:
        answer = self._next_answer()
        lent = len(self._buffers) - len(self._free) - len(self._waiting)
        ticket = self._waiting.popleft()
        release = functools.partial(self._free.append, ticket.buffer)
        memory = self._buffers[ticket.buffer]
        if isinstance(answer, Failure):
            ticket.outcome = answer
            release()
        elif lent < len(self._buffers) - LIMITS.jobs_per_worker:
            ticket.outcome = unpack_in_place(memory, answer, release)
        else:
            ticket.outcome = unpack_copies(memory, answer, self._copies)
            release()
        for message in answer.warnings if isinstance(answer, Parcel) else ():
            warnings.warn(message, H5ConvertWarning, stacklevel=2)

    def _next_answer(self) -> Parcel | Failure:
        try:
            while not self.connection.poll(_PATIENCE_SECONDS):
                if not self.process.is_alive():  # a child of its own may be holding the pipe open
                    raise EOFError
            answer: Parcel | Failure = self.connection.recv()
        except (EOFError, ConnectionError):
            raise self._death() from None
        return answer

    def _death(self) -> LoaderError:
        self.process.join(_PATIENCE_SECONDS)
        code = self.process.exitcode
        if code is None or code >= 0:
            cause = f"exited with code {code}. Its own message, if any, is above."
        else:
            cause = f"was killed by signal {-code} ({signal.strsignal(-code)})."
        if code == -signal.SIGKILL:
            cause += " If memory ran out, use fewer workers or smaller batches."
        return LoaderError(f"a worker of ShardLoader (process {self.process.pid}) {cause}")


class Processes(BackEnd):
    """Deals jobs to worker processes in turn. They end with `stop`, with this object, or with this process."""

    def __init__(self, maker: BatchMaker, count: int, finish: Callable[[Any], Any]) -> None:
        self.maker = maker
        self.count = count
        self.ahead = count * LIMITS.jobs_per_worker - 1
        self._finish = finish
        self._owner = os.getpid()
        self._workers: list[_Worker] = []
        self._turns = itertools.cycle(range(count))
        self.stop = weakref.finalize(self, _stop, self._workers, self._owner)

    @property
    def is_running(self) -> bool:
        return self.stop.alive and self._owner == os.getpid()

    def start(self, context: Any) -> None:
        try:
            for _ in range(self.count):
                self._workers.append(_start_worker(context, self.maker))
        except BaseException:
            self.stop()
            raise

    def submit(self, job: Job) -> Promise:
        turn = next(self._turns)
        ticket = self._ask(turn, lambda worker: worker.submit(job))
        return functools.partial(self._batches_of, turn, ticket)

    def _batches_of(self, turn: int, ticket: _Ticket) -> list[Any]:
        outcome = self._ask(turn, lambda worker: worker.outcome_of(ticket))
        if isinstance(outcome, Failure):
            raise outcome.error()
        return [self._finish(batch) for batch in outcome]

    def _ask(self, turn: int, question: Callable[[_Worker], Any]) -> Any:
        if not self.is_running:
            raise LoaderError("the workers of this pass have been stopped. Iterate over the ShardLoader anew.")
        try:
            return question(self._workers[turn])
        except BaseException:
            # After a death or a Ctrl-C we cannot tell which job the next answer is for. The next pass starts afresh.
            self.stop()
            raise


def context_of(given: Any) -> Any:
    """Return the multiprocessing context that a start method's name, a context or None stands for."""
    if given is None:
        # get_context() would fix the default for good, and so make a later set_start_method() fail.
        given = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if not isinstance(given, str):
        return given
    if given not in multiprocessing.get_all_start_methods():
        known = multiprocessing.get_all_start_methods()
        raise InvalidArgument(f"multiprocessing_context must be one of {known}, not {given!r}.")
    return multiprocessing.get_context(given)


def _start_worker(context: Any, maker: BatchMaker) -> _Worker:
    buffers = [SharedMemory.create() for _ in range(LIMITS.jobs_per_worker + LIMITS.lent_buffers)]
    ours, theirs = context.Pipe()
    has_torch = sys.modules.get("torch") is not None
    process = context.Process(target=serve, args=(theirs, maker, buffers, has_torch), name="ShardLoader", daemon=True)
    try:
        process.start()
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidArgument(
            f"workers that start by {context.get_start_method()} get the dataset and its transforms by pickle, which "
            f"failed: {error}. Define them at the top level of a module, and not as lambdas."
        ) from error
    finally:
        theirs.close()
    return _Worker(process, ours, buffers)


def _stop(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:
        return  # a forked child has only a copy of this object
    for worker in workers:
        worker.connection.close()
        worker.process.kill()  # it holds nothing that would outlast it
    for worker in workers:
        worker.process.join()
    workers.clear()


def serve(connection: Connection, maker: BatchMaker, buffers: list[SharedMemory], parent_has_torch: bool) -> None:
    """Run a worker: answer each JobTicket with a Parcel or a Failure, until the parent ends or stops it."""
    gc.freeze()  # to collect what a fork inherited would copy its pages, and run the parent's destructors here
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is for the loop to handle
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the handlers of the training framework
    threading.Thread(target=_die_with_parent, args=(os.getppid(),), daemon=True).start()
    glue = None
    if parent_has_torch or sys.modules.get("torch"):
        glue = import_module("h5convert.reader.torch.tensors")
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
    """Send our warnings to a list from now on, and return that list. A worker's own output is often not seen."""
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
    """End this worker when its parent does. The pipe is no sure sign: other children may be holding it open."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.is_alive() and os.getppid() == first_parent:
        parent.join(_WATCH_SECONDS)
    os._exit(1)
