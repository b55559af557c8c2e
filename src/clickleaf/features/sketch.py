"""Recognising a model's training rows, in whatever format and order they come back."""

from collections.abc import Iterable
from dataclasses import replace

import msgspec
import numpy as np

from clickleaf.data.batch import Batch
from clickleaf.runtime.arrays import U64, Bools, require

_DIGESTS = 4096
_ROUGHLY = np.uint64(2**64 - 2**42)  # ten bits of a mantissa, which writing as text or as float32 keeps


class Sketch(msgspec.Struct):
    digests: U64
    """The lowest of the sample's rows."""
    chance: float
    """The share of new rows that equal one of the sample's anyway."""
    sampled: float
    """The share of the log that the sample held."""

    def __post_init__(self) -> None:
        require(self.digests.ndim == 1 and len(self.digests), "sketch")

    @classmethod
    def of(cls, sample: Batch, held_out: Bools, rows: int) -> Sketch:
        digests = _digests(sample)
        repeats = np.isin(digests[held_out], digests[~held_out])
        return cls(np.unique(digests)[:_DIGESTS], (repeats.sum() + 0.5).item() / (len(repeats) + 1), len(sample) / rows)

    def recognises(self, batches: Iterable[Batch]) -> bool:
        """Whether a good part of these are training rows. Where every row is common, none can be told, or need be."""
        low = (digests[digests <= self.digests[-1]] for digests in map(_digests, batches))
        seen = np.isin(np.unique(np.concatenate([self.digests[:0], *low])), self.digests)
        expected = len(seen) * self.chance
        margin = max(4 * np.sqrt(expected * (1 - self.chance) + 1), len(seen) * self.sampled / 4)
        return bool(seen.sum() > expected + margin)


def _digests(batch: Batch) -> U64:
    rough = (np.nan_to_num(batch.numbers + 0.0, nan=np.inf).view(np.uint64) & _ROUGHLY).view(np.float64)
    return replace(batch, numbers=rough).digests()
