"""A learner's passes over a whole log, in runs after which it can be saved, and a cluster's copies mixed."""

from collections.abc import Callable, Iterator

from clickleaf import parallel, progress
from clickleaf.data.batch import Batch
from clickleaf.data.spool import Batches, Spool
from clickleaf.learners.base import Examples, Learner
from clickleaf.learners.mixing import mix

Lesson = Callable[[Batch], Examples]

_RUNS_HERE = 32
_MOST_ROWS_APART = 20_000_000


def learn_over(
    spool: Spool, learner: Learner, lesson: Lesson, passes: int, threads: int | None, done: int = 0
) -> Iterator[int]:
    """Yields how many rows it has been through, counting every pass. It starts after `done` of them."""
    site, shared = spool.site, spool.site.share(lesson)
    # More copies stray further apart, and so are mixed more often.
    mixings = max(2 + site.lanes.bit_length(), spool.rows // (site.lanes * _MOST_ROWS_APART))
    if not spool.rows:
        return
    with progress.task("Learning", passes * spool.rows - done) as advance:
        for number in range(1 + done // spool.rows, passes + 1):
            first = spool.kept[0].first_serial + done % spool.rows
            for run in spool.after(first).runs(mixings if site.remote else _RUNS_HERE):
                run.fold(learner, _learn, mix, shared, number, first, threads)
                rows = run.rows - max(first - run.kept[0].first_serial, 0)
                advance(rows)
                done += rows
                yield done


def _learn(batches: Batches, learner: Learner, lesson: Lesson, number: int, first: int, threads: int | None) -> None:
    """A run on another number of workers may have stopped within a partition."""
    rest = (batch if batch.serial[0] >= first else batch.take(batch.serial >= first) for batch in batches)
    for examples in parallel.in_order(lesson, filter(len, rest), threads):
        learner.learn_pass(examples, number)
