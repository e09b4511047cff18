"""Workers on a `dask.distributed` cluster."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

from h5convert.errors import Failed, Refused
from h5convert.execute.workers import R, Workers, check_worker, coordinator, lost_worker, refuse_workers
from h5convert.limits import LIMITS
from h5convert.plan.shards import ColumnPlan
from h5convert.plan.tasks import Budget, fit_memory

if TYPE_CHECKING:
    import distributed

IDLE_SECONDS = 60  # without any worker


class Cluster(Workers):
    def __init__(self, client: "distributed.Client", address: str) -> None:
        super().__init__(client.get_executor(pure=False), jobs=0)
        self._client = client
        self._address = address
        self._last_seen = time.monotonic()

    @staticmethod
    def connect(address: str) -> "Cluster":
        """Connect to a scheduler, and wait until it has a worker."""
        try:
            import distributed
        except ImportError:
            raise Refused("--scheduler needs Dask. Install h5convert with its `dask` extra.") from None
        try:
            client = distributed.Client(address, timeout=LIMITS.first_contact, set_as_default=False)
        except (OSError, ValueError) as error:
            raise Failed(
                f"the Dask scheduler at {address} cannot be reached ({error}). Check the address, and that it runs."
            ) from None
        try:
            cluster = Cluster(client, address)
            cluster.watch()
            while not cluster.jobs:
                time.sleep(0.2)
                cluster.watch()
        except BaseException:
            client.close()
            raise
        return cluster

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def _threads(self) -> int:
        if self._client.status != "running":
            raise Failed(f"the Dask scheduler at {self._address} was lost. Run the command again to resume.")
        if threads := sum(self._client.nthreads().values()):
            self._last_seen = time.monotonic()
        elif time.monotonic() - self._last_seen > IDLE_SECONDS:
            raise Failed(
                f"the Dask scheduler at {self._address} has had no worker for {IDLE_SECONDS} seconds. "
                "Start some, and run the command again."
            )
        return int(threads)

    def budget(self, columns: Sequence[ColumnPlan], memory: int) -> Budget:
        """Plan the memory of the jobs. On a cluster, `memory` is for each task."""
        return fit_memory(columns, 1, memory)._replace(jobs=self.jobs)

    def watch(self) -> None:
        self.jobs = self._threads() or self.jobs

    def check(self, locations: Sequence[str]) -> None:
        answers = self._client.run(check_worker, coordinator(), list(locations), on_error="return")
        refuse_workers(
            [
                f"{worker} {problem}"
                for worker, answer in answers.items()
                for problem in (answer if isinstance(answer, list) else [f"cannot run this h5convert: {answer!r}"])
            ]
        )

    def _result(self, future: Future[R]) -> R:
        import distributed

        try:
            return future.result()
        except (distributed.KilledWorker, distributed.comm.CommClosedError) as error:
            raise lost_worker(error) from None
