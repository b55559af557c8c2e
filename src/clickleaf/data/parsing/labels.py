"""The label, weight and out-of columns as clicks and trials."""

import numpy as np
import pyarrow as pa

from clickleaf.data.hashing import key_of
from clickleaf.data.parsing.arrow import as_text, from_numpy, is_binary, text_array
from clickleaf.data.parsing.categories import hash_array, read_keys
from clickleaf.data.parsing.chunk import Cells
from clickleaf.data.parsing.numbers import read_numbers, try_numbers
from clickleaf.runtime.arrays import F64, Array

_WORDS = {"yes": 1.0, "y": 1.0, "t": 1.0, "no": 0.0, "n": 0.0, "f": 0.0}
_SEED = np.uint64(0)


def texts_at(cells: Cells, rows: Array) -> list[str]:
    if is_binary(cells.array):
        return [
            (value or b"").decode(errors="backslashreplace") for value in cells.array.take(from_numpy(rows)).to_pylist()
        ]
    if len(rows) < 100 and cells.array.type in (pa.string(), pa.large_string()):
        return [cells.array[row].as_py() for row in rows.tolist()]
    return list(as_text(cells.array.take(from_numpy(rows))).cast(pa.large_string()).to_pylist())


def frequent_labels(cells: Cells, share: float, seed: np.uint64 = _SEED) -> tuple[tuple[str, ...], float]:
    """The values that have at least this share of the rows, the most frequent first, and their share together."""
    keys, first, counts = np.unique(read_keys(cells, seed), return_index=True, return_counts=True)
    frequent = np.flatnonzero(counts >= max(share * len(cells), 2))
    frequent = frequent[np.argsort(-counts[frequent], kind="stable")]
    covered = float(counts[frequent].sum() / max(len(cells), 1))
    return tuple(_spelled(keys[frequent], texts_at(cells, first[frequent]), seed)), covered


def _spelled(keys: Array, texts: list[str], seed: np.uint64 = _SEED) -> list[str]:
    missing = key_of(seed, "")
    return ["" if key == missing else text.strip() for key, text in zip(keys, texts, strict=True)]


def distinct_labels(cells: Cells) -> tuple[list[str], Array]:
    """Each distinct value as text, with a missing one as empty, and each row's index into them."""
    keys, first, codes = np.unique(read_keys(cells, _SEED), return_index=True, return_inverse=True)
    return _spelled(keys, texts_at(cells, first)), codes


def label_keys(labels: list[str], seed: np.uint64 = _SEED) -> Array:
    return hash_array(text_array(labels), seed)


def read_outcomes(cells: Cells, positive: str | None, negative: str | None) -> F64:
    """1 for a click and 0 for none. A fraction between them is a share of clicks."""
    if positive is not None:
        texts, codes = distinct_labels(cells)
        folded = label_keys([text.casefold() for text in texts])
        yes, no = (folded == key for key in label_keys([positive.casefold(), (negative or "").casefold()]))
        known = (yes | no | (negative is None)) & (np.array(texts) != "")
        cells.require(known[codes], f"is neither {positive!r} nor {negative!r}. Correct or remove the row.")
        return np.asarray(yes[codes], np.float64)
    outcomes = np.empty(len(cells))
    if unreadable := try_numbers(cells, outcomes):
        texts, codes = distinct_labels(cells)
        words = np.array([_WORDS.get(text.casefold(), np.nan) for text in texts])
        outcomes[unreadable] = words[codes[unreadable]]
    outcomes[outcomes == -1] = 0
    cells.require(
        (outcomes >= 0) & (outcomes <= 1),
        "is not a label. Labels are 0/1, -1/1, true/false or yes/no. For another pair, name the click with "
        "--positive; for counts, add --out-of; for more than two classes, use --learner softmax or "
        "--learner hierarchical-softmax.",
    )
    return outcomes


def read_amounts(cells: Cells, what: str, blank: float = np.nan) -> F64:
    amounts = np.nan_to_num(read_numbers(cells), nan=blank)
    cells.require((amounts >= 0) & (amounts < 1e15), f"is not {what}, which is a number from 0 to 1e15.")
    return amounts


def read_counts(clicks: Cells, out_of: Cells) -> tuple[F64, F64, int]:
    """Clicks, impressions, and how many rows' clicks were capped: platforms count two clicks on one impression.

    A blank count is 0, as Meta writes it.
    """
    counts, trials = read_amounts(clicks, "a count of clicks", 0), read_amounts(out_of, "a count of impressions", 0)
    over = int(np.count_nonzero(counts > trials))
    if over > min(2 + len(counts) / 10, len(counts) / 2):
        clicks.require(
            counts <= trials, f"is more than the row's {out_of.name!r}, as in many rows. Check both columns."
        )
    return np.minimum(counts, trials), trials, over
