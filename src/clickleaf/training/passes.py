"""A learner's passes over a whole log, in runs after which it can be saved, and a cluster's copies mixed."""

from collections.abc import Callable, Iterator

from clickleaf.data.batch import Batch
from clickleaf.data.storage.partitioned_log import Batches, PartitionedLog
from clickleaf.learners.base import Examples, Learner
from clickleaf.learners.mixing import mix
from clickleaf.runtime import parallel, progress

Encode = Callable[[Batch], Examples]

_RUNS_HERE = 32
_MOST_ROWS_APART = 20_000_000


def learn_over(
    partitions: PartitionedLog, learner: Learner, encode: Encode, passes: int, threads: int | None, done: int = 0
) -> Iterator[int]:
    """Yields how many rows it has been through, counting every pass. It starts after `done` of them."""
    executor, shared = partitions.executor, partitions.executor.share(encode)
    # More copies stray further apart, and so are mixed more often.
    mixings = max(2 + executor.parallelism.bit_length(), partitions.rows // (executor.parallelism * _MOST_ROWS_APART))
    if not partitions.rows:
        return
    with progress.task("Learning", passes * partitions.rows - done) as advance:
        for number in range(1 + done // partitions.rows, passes + 1):
            first = partitions.refs[0].first_serial + done % partitions.rows
            for run in partitions.after(first).runs(mixings if executor.remote else _RUNS_HERE):
                run.fold(learner, _learn, mix, shared, number, first, threads)
                rows = run.rows - max(first - run.refs[0].first_serial, 0)
                advance(rows)
                done += rows
                yield done


def _learn(batches: Batches, learner: Learner, encode: Encode, number: int, first: int, threads: int | None) -> None:
    """A run on another number of workers may have stopped within a partition."""
    rest = (batch if batch.serial[0] >= first else batch.take(batch.serial >= first) for batch in batches)
    for examples in parallel.in_order(encode, filter(len, rest), threads):
        learner.learn_pass(examples, number)
