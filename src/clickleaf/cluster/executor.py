"""The few things that a stage needs in order to run anywhere."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from clickleaf.runtime import parallel

Handle = Any
"""Stands for a value, and stays where the value is. A task is given the values of its handles, in lists too."""

Cluster = Any
"""A scheduler's address, `local:N` for so many workers on this machine, or a Dask client."""


class ClusterError(OSError):
    """The cluster failed, and not the job."""


class CollectiveRank(NamedTuple):
    """One copy's place in a program that runs on every worker at once."""

    number: int
    copies: int
    address: tuple[str, int]
    """Where the first copy listens, for those that know the `key`."""
    key: bytes
    threads: int


class Executor:
    """This process, where a handle is the value itself. On a cluster a task may run twice, so it must be pure."""

    remote = False
    parallelism = 1
    """How many tasks run at once."""
    workers = 1

    def submit(self, function: Callable[..., Any], *arguments: Any, affinity: int | None = None) -> Handle:
        """Tasks of one `affinity` run on one worker if they can, so that what they pass on need not travel."""
        return function(*arguments)

    def share(self, value: Any) -> Handle:
        """For a large value that many tasks take."""
        return value

    def fetch(self, handle: Handle) -> Any:
        return handle

    def summaries[Result](self, function: Callable[[Any], Result], handles: list[Handle]) -> list[Result]:
        """Something small of each value, taken as soon as the value is made and before it may be put on disk."""
        return list(map(function, handles))

    def delegate[Result](self, job: Callable[..., Result], *arguments: Any) -> Result:
        """Run a job that has tasks of its own, away from the client, which then sees only its result."""
        return job(*arguments)

    def at_once[Result](
        self, function: Callable[..., Result], items: Sequence[Any], threads: int | None, *shared: Any
    ) -> list[Result]:
        """`function(item, *shared)` for a few items. They share this machine's threads, if it has enough."""
        threads = parallel.thread_count(threads)
        if self.parallelism > threads < len(items):
            handles = list(map(self.share, shared))
            return list(map(self.fetch, [self.submit(function, x, *handles, affinity=n) for n, x in enumerate(items)]))
        return parallel.side_by_side(lambda item: function(item, *shared), items, threads)

    def in_order[Result](self, function: Callable[..., Result], calls: Iterable[tuple[Any, ...]]) -> Iterator[Result]:
        """The result of each call, with only a few running ahead of the consumer."""
        running: deque[Handle] = deque()
        for arguments in calls:
            running.append(self.submit(function, *arguments))
            if len(running) > 4 * self.parallelism * self.remote:
                yield self.fetch(running.popleft())
        while running:
            yield self.fetch(running.popleft())
