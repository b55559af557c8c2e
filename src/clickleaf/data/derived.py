"""Numbers that follow from two columns of a row: where a value stands in a list, and how alike two vectors are."""

from typing import Literal

import numpy as np

from clickleaf.data.batch import Bags
from clickleaf.runtime.arrays import F64, U64
from clickleaf.runtime.jit import kernel

Derivation = Literal["has", "count", "from_end", "from_start", "cosine", "dot"]
# A list's latest entry may be its last or its first, so a place is counted from both ends.
OF_MATCHES: dict[Derivation, str] = {
    "has": "whether {1} is in {0}",
    "count": "how often {1} is in {0}",
    "from_end": "the place of {1} from the end of {0}",
    "from_start": "the place of {1} from the start of {0}",
}
OF_VECTORS: dict[Derivation, str] = {
    "cosine": "the cosine of {0} and {1}",
    "dot": "the dot product of {0} and {1}",
}


def match(sequences: Bags, column: int, keys: U64) -> dict[Derivation, F64]:
    """Each row's key against its own entries of one column of `sequences`. An absent key has no place."""
    _match(sequences, column, keys, out := np.empty((len(OF_MATCHES), len(keys))))
    return dict(zip(OF_MATCHES, out, strict=True))


@kernel()
def _match(sequences: Bags, column: int, keys: U64, out: F64) -> None:
    for row in range(len(keys)):
        length, count, first, last = 0, 0, np.nan, np.nan
        for entry in range(sequences.offsets[row], sequences.offsets[row + 1]):
            if sequences.columns[entry] == column:
                length += 1
                if sequences.keys[entry] == keys[row]:
                    first, last, count = first if count else float(length), float(length), count + 1
        out[0, row], out[1, row], out[2, row], out[3, row] = count > 0, count, length + 1 - last, first


def similarity(left: F64, right: F64) -> dict[Derivation, F64]:
    """Of vectors of shape (length, rows). A missing part makes both missing, and a vector of zeros the cosine."""
    _similarity(left, right, out := np.zeros((3, left.shape[1])))
    return dict(zip(OF_VECTORS, out, strict=False))


@kernel()
def _similarity(left: F64, right: F64, out: F64) -> None:
    """Summed part by part, so that a row's result does not depend on the rows beside it."""
    for part in range(len(left)):
        for row in range(left.shape[1]):
            out[0, row] += left[part, row] * left[part, row]
            out[1, row] += left[part, row] * right[part, row]
            out[2, row] += right[part, row] * right[part, row]
    for row in range(left.shape[1]):
        cosine = out[1, row] / np.sqrt(out[0, row] * out[2, row])
        out[0, row] = cosine if np.isfinite(cosine) else np.nan
        out[1, row] = out[1, row] if np.isfinite(out[1, row]) else np.nan
