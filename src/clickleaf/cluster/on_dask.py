"""Tasks on Dask, which runs them again when a worker dies. No wait here is without an end."""

import time
import uuid
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing
from functools import partial
from typing import Any

import dask
import distributed
from dask.utils import funcname

import clickleaf
from clickleaf.cluster.executor import ClusterError, Executor, Handle
from clickleaf.runtime import parallel

PATIENCE = 60.0
"""Seconds for which a cluster may be without a worker."""

_LOOK_SECONDS = 1.0
_AGAIN = "Run the command again: training resumes from its checkpoint, and nothing else was written."


class DaskExecutor(Executor):
    remote = True

    def __init__(self, client: distributed.Client) -> None:
        self._client: distributed.Client | None = client
        self._job: str | None = None
        self._handles: weakref.WeakSet[Handle] = weakref.WeakSet()
        self._staffed_at = time.monotonic()
        while not (workers := client.nthreads()):
            self._look()
            time.sleep(_LOOK_SECONDS)
        self.parallelism, self.workers, self._addresses = sum(workers.values()), len(workers), list(workers)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_client": None, "_handles": None}

    def close(self) -> None:
        """Free the workers' memory now: a handle in a cycle would hold it until some later collection."""
        for handle in list(self._handles or ()):
            handle.release()

    @property
    def client(self) -> distributed.Client:
        """A job that was delegated has its worker's."""
        if self._client is None:
            self._client, self._job = distributed.get_client(), distributed.get_worker().get_current_task()
            self._staffed_at, self._handles = time.monotonic(), weakref.WeakSet()
        return self._client

    def submit(
        self, function: Callable[..., Any], *arguments: Any, affinity: int | None = None, **placement: Any
    ) -> Handle:
        if affinity is not None:
            placement = {"workers": [self._addresses[affinity % self.workers]], "allow_other_workers": True}
        return self._submit(
            funcname(function), partial(_task, clickleaf.__version__, function), *arguments, **placement
        )

    def _submit(self, name: str, function: Callable[..., Any], *arguments: Any, **placement: Any) -> Handle:
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
            return self._kept(self.client.submit(function, *arguments, key=f"{name}-{uuid.uuid4()}", **placement))

    def _kept(self, handle: Handle) -> Handle:
        self._handles.add(handle)
        return handle

    def share(self, value: Any) -> Handle:
        """A worker keeps its own value. The client's goes to the scheduler, so that it outlives any worker."""
        client = self.client
        return self._kept(client.scatter([value], hash=False)[0]) if self._job else self.submit(lambda: value)

    def summaries[Result](self, function: Callable[[Any], Result], handles: list[Handle]) -> list[Result]:
        return list(map(self.fetch, [self.submit(function, handle, priority=1) for handle in handles]))

    def delegate[Result](self, job: Callable[..., Result], *arguments: Any) -> Result:
        result: Result = self.fetch(
            self._submit("job", partial(_job, clickleaf.__version__, self, partial(job, *arguments)))
        )
        return result

    def fetch(self, handle: Handle, watch: Callable[[], None] = lambda: None) -> Any:
        """`watch` is called now and then, and may raise."""
        try:
            while not self._is_done(handle):
                self._look()
                watch()
            return handle.result()
        except distributed.KilledWorker:
            raise ClusterError(f"Several workers died on one task, most likely for want of memory. {_AGAIN}") from None
        except CancelledError, distributed.comm.CommClosedError:
            raise ClusterError(
                f"The scheduler was lost, or a worker with the only copy of some data. {_AGAIN}"
            ) from None

    def _is_done(self, handle: Handle) -> bool:
        try:
            handle.exception(_LOOK_SECONDS)
        except TimeoutError:
            return False
        return True

    def _look(self) -> None:
        if self.client.status != "running":
            raise CancelledError
        running = self.client.processing()
        if self._job and not any(self._job in keys for keys in running.values()):
            raise ClusterError("The job was cancelled.")
        if running:
            self._staffed_at = time.monotonic()
        elif time.monotonic() - self._staffed_at > PATIENCE:
            raise ClusterError(f"The cluster has had no worker for {PATIENCE:g} s. {_AGAIN}")


def _task[Result](version: str, function: Callable[..., Result], *arguments: Any, threads: int = 1) -> Result:
    if version != clickleaf.__version__:
        raise ClusterError(f"A worker has clickleaf {clickleaf.__version__}, and the client {version}. Align them.")
    with parallel.at_most(threads):
        return function(*arguments)


def _job[Result](version: str, executor: DaskExecutor, job: Callable[[], Result]) -> Result:
    """It gives up its place in the worker's pool, or on a lone worker its own tasks would never start."""
    distributed.secede()
    with closing(executor):
        return _task(version, job, threads=distributed.get_worker().state.nthreads)
