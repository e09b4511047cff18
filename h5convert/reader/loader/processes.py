"""The back end of `workers=N`: processes that last from pass to pass, and make batches in shared buffers."""

import functools
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from h5convert.common.memory import Buffers
from h5convert.errors import H5ConvertWarning, InvalidArgument
from h5convert.limits import LIMITS
from h5convert.reader.loader.jobs import BackEnd, Job, LoaderError, Promise
from h5convert.reader.loader.making import BatchMaker
from h5convert.reader.loader.transport import Parcel, unpack_copies, unpack_in_place
from h5convert.reader.loader.worker import Failure, JobTicket, serve
from h5convert.storage.shared_memory import SharedMemory

_PATIENCE_SECONDS = 1.0  # between two looks at whether a silent worker lives


@dataclass
class _Ticket:
    """A job that a worker has been given."""

    buffer: int
    outcome: list[Any] | Failure | None = None


class _Worker:
    """The loop's end of one process, which answers its jobs in the order that it got them."""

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
    """Deals jobs to its workers in turn. They end with `stop`, with this object, or with this process."""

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
    """The multiprocessing context that a start method's name, a context or None stands for."""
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
