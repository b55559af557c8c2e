"""What the networks over embeddings share: rows that wait for a minibatch to fill, and a row as a network's input."""

from typing import ClassVar, Self

import msgspec
import numpy as np

from clickleaf.learners.base import Examples
from clickleaf.learners.embeddings import PLACE, ROW, Embedded, Embeddings, check_embeddings, find_active
from clickleaf.learners.network import MINIBATCH
from clickleaf.learners.simd import load8, store
from clickleaf.runtime.arrays import F32, I64, require
from clickleaf.runtime.jit import kernel


class Minibatched(Embedded):
    unfinished: Examples
    """Rows that wait for their minibatch to fill."""

    takes_dense: ClassVar[bool] = True

    @property
    def minibatch(self) -> int:
        """The rows in the next one."""
        return MINIBATCH

    def learn_minibatches(self, examples: Examples, start: int, stop: int) -> int:
        """As many whole ones as there are. Returns the first row that is left over."""
        raise NotImplementedError

    def learn(self, examples: Examples, start: int, stop: int) -> None:
        if self.unfinished.rows:
            filling = min(stop - start, self.minibatch - self.unfinished.rows)
            self.unfinished = Examples.concatenate([self.unfinished, examples.take(slice(start, start + filling))])
            if not self.learn_minibatches(self.unfinished, 0, self.unfinished.rows):
                return
            start += filling
        self.unfinished = examples.take(np.arange(self.learn_minibatches(examples, start, stop), stop))

    def snapshot(self) -> Self:
        return msgspec.structs.replace(super().snapshot(), unfinished=self.unfinished.take(slice(0, 0)))

    def check_inputs(self, fields: int, dense: int, inputs: int, learns: bool) -> None:
        """Of a network that takes so many."""
        width = self.embeddings.vectors.shape[-1]
        require(width > 0 and width % 8 == 0 and inputs >= dense, "layers")
        check_embeddings(self.embeddings, fields, (inputs - dense) // width, width, learns)
        self.unfinished.check(fields, dense)
        require(self.unfinished.rows < self.minibatch, "minibatch")


@kernel()
def gather(embeddings: Embeddings, examples: Examples, row: int, active: I64, values: F32, x: F32) -> int:
    """Fill one row of the network's input, which starts as zeros. A field's embedding is the sum of its inputs'."""
    count, width = find_active(embeddings, examples, row, active, values), embeddings.vectors.shape[1]
    for index in range(count):
        for lane in range(0, width, 8):
            at = active[index, PLACE] * width + lane
            store(x, at, load8(x, at) + load8(embeddings.vectors, active[index, ROW] * width + lane) * values[index])
    numbers = x[len(x) - examples.dense.shape[1] :]
    for at in range(len(numbers)):
        numbers[at] = examples.dense[row, at]
    return count
