"""Keys: a stable 64-bit hash of a column and a canonical value.

Model files depend on these functions: a change to any of them is a new format version.
"""

import numpy as np

from clickleaf.runtime.arrays import I64, U8, U64, Array, Spans, signed
from clickleaf.runtime.intrinsics import load_word
from clickleaf.runtime.jit import kernel

MISSING_WORDS = ("na", "n/a", "#n/a", "#na", "nan", "-nan", "null", "none", "<na>", "nat", "\\n", "?", "-")

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOWER_CASE = np.uint64(0x2020202020202020)
_KEYWORD_SPREAD = np.uint64(0x7CE42C8218072E8D)  # gives each keyword a slot of its own
_EVERY_BYTE = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)
_NA, _NONE = (np.uint64(int.from_bytes(word, "little")) | _LOWER_CASE for word in (b"na", b"none"))
_ZERO, _DOT, _MINUS, _PLUS, _EQUALS, _AT, _APOSTROPHE, _A = b"0.-+=@'A"


def _keyword_table() -> tuple[U64, Array]:
    words, meanings = np.zeros(32, np.uint64), np.zeros(32)
    for word, meaning in (dict.fromkeys(MISSING_WORDS, np.nan) | {"true": 1, "false": 0}).items():
        folded = int.from_bytes(word.encode(), "little") | int(_LOWER_CASE)
        slot = folded * int(_KEYWORD_SPREAD) % 2**64 >> 59
        assert not words[slot]
        words[slot], meanings[slot] = folded, meaning
    return words, meanings


_KEYWORDS, _MEANINGS = _keyword_table()
# The digits of small integers, under their count.
_SPELLED = np.array([int.from_bytes(b"%d" % n, "little") | len(str(n)) << 32 for n in range(2000)], np.uint64)


@kernel()
def mix(value: np.uint64) -> np.uint64:
    """The SplitMix64 finaliser: every input bit reaches every output bit."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel()
def combine(key: np.uint64, other: np.uint64) -> np.uint64:
    """The key of an ordered pair. Keys are odd, so that tables can use 0 for an empty slot."""
    return mix(key * _GOLDEN + other) | np.uint64(1)


@kernel()
def _first_bytes(count: int) -> np.uint64:
    unused = np.uint64(32 - 4 * count)
    return np.uint64(~np.uint64(0) >> unused >> unused)


@kernel()
def _word(data: U8, start: int, length: int) -> np.uint64:
    """Up to eight bytes as one number. Reads in one step wherever that stays inside the buffer."""
    if start + 8 <= len(data):
        return np.uint64(load_word(data, start) & _first_bytes(length))
    word = np.uint64(0)
    for at in range(length):
        word |= np.uint64(data[start + at]) << np.uint64(8 * at)
    return word


# A seed's last four bits say how it reads text: xx10 folds A to Z, 1x00 folds every letter, and x100 takes NA for a
# value. Any other seed is odd, or 0.
def ascii_case(seed: np.uint64) -> np.uint64:
    """A seed under which A to Z are a to z."""
    return seed & ~np.uint64(3) | np.uint64(2)


def with_rules(seed: np.uint64, any_case: bool, na_is_value: bool) -> np.uint64:
    return seed & ~np.uint64(15) | np.uint64(8 * any_case + 4 * na_is_value) if any_case or na_is_value else seed


def folds_every_letter(seed: np.uint64) -> bool:
    """Kernels fold only A to Z, so the others must be folded before."""
    return int(seed) & 11 == 8


@kernel()
def _cased(seed: np.uint64, word: np.uint64) -> np.uint64:
    """Eight bytes as the seed reads them."""
    low = word & ~_HIGH_BITS
    from_a, past_z = low + _EVERY_BYTE * np.uint64(128 - _A), low + _EVERY_BYTE * np.uint64(128 - _A - 26)
    capitals = from_a & ~past_z & ~word & _HIGH_BITS
    folds = (seed & np.uint64(3) == np.uint64(2)) | (seed & np.uint64(11) == np.uint64(8))
    return word | capitals >> np.uint64(2) if folds else word


@kernel()
def hash_bytes(seed: np.uint64, data: U8, start: int, stop: int) -> np.uint64:
    state = seed + np.uint64(stop - start)
    while stop - start > 8:
        state = combine(state, _cased(seed, load_word(data, start)))
        start += 8
    return combine(state, _cased(seed, _word(data, start, stop - start)))


@kernel()
def same_bytes(data: U8, one: int, other: int, length: int) -> bool:
    differing = np.uint64(0)
    for at in range(0, length, 8):
        differing |= _word(data, one + at, min(length - at, 8)) ^ _word(data, other + at, min(length - at, 8))
    return not differing


@kernel()
def trim(data: U8, start: int, stop: int) -> tuple[int, int]:
    while start < stop and data[start] <= 32:
        start += 1
    while start < stop and data[stop - 1] <= 32:
        stop -= 1
    return start, stop


@kernel()
def read_keyword(data: U8, start: int, stop: int) -> float:
    """NaN for NA and its kin, 1 for true and 0 for false, in any case; -1 for other text."""
    if stop == start:
        return np.nan
    if stop - start > 5:
        return -1.0
    word = _word(data, start, stop - start)
    return float(_MEANINGS[_keyword_slot(word)]) if _is_keyword(word) else -1.0


@kernel()
def _keyword_slot(word: np.uint64) -> np.uint64:
    return (word | _LOWER_CASE) * _KEYWORD_SPREAD >> np.uint64(59)


@kernel()
def _is_keyword(word: np.uint64) -> np.bool_:
    return np.bool_(_KEYWORDS[_keyword_slot(word)] == word | _LOWER_CASE)


@kernel()
def _without_zero_fraction(data: U8, start: int, stop: int) -> int:
    """Where `7.00` ends once it is `7`. Other text keeps its end."""
    dot = stop - 1
    while dot > start and data[dot] == _ZERO:
        dot -= 1
    if data[dot] != _DOT or dot == stop - 1 or dot == start:
        return stop
    for at in range(start + (data[start] == _MINUS), dot):
        if not _ZERO <= data[at] <= _ZERO + 9:
            return stop
    return dot


@kernel()
def hash_cell(seed: np.uint64, data: U8, start: int, stop: int) -> np.uint64:
    """The key of a value as text: trimmed, with NA as empty, true as 1 and 7.0 as 7."""
    start, stop = trim(data, start, stop)
    keyword = read_keyword(data, start, stop)
    if np.isnan(keyword):
        if seed & np.uint64(7) != np.uint64(4) or _word(data, start, stop - start) | _LOWER_CASE not in (_NA, _NONE):
            stop = start
    elif keyword >= 0:
        return combine(seed + np.uint64(1), np.uint64(_ZERO + keyword))
    elif data[stop - 1] == _ZERO:
        stop = _without_zero_fraction(data, start, stop)
    if stop - start > 1 and data[start] == _APOSTROPHE and data[start + 1] in (_MINUS, _PLUS, _EQUALS, _AT):
        start += 1  # our CSV writer put it there, to keep a spreadsheet from running the value
    return hash_bytes(seed, data, start, stop)


@kernel()
def first_words(texts: Spans, words: U64) -> None:
    """Eight bytes from the start of each value, side by side, so that a loop over them can be vectorised."""
    starts, _, data = texts
    if len(data) >= 8:
        for row in range(len(words)):
            words[row] = load_word(data, min(signed(starts[row]), len(data) - 8))


@kernel()
def word_length(texts: Spans, row: int) -> tuple[int, bool]:
    """How many of a value's bytes are in its first word, and whether `first_words` has them and no more follow."""
    starts, stops, data = texts
    length = signed(stops[row] - starts[row])
    return min(length, 8), (length <= 8) & (signed(starts[row]) + 8 <= len(data))


@kernel()
def _hash_plain_words(seed: np.uint64, texts: Spans, words: U64) -> int:
    """Replace each word with its key, or with 0 unless its value is canonical already. Returns the count of those."""
    others = 0
    for row in range(len(words)):
        length, whole = word_length(texts, row)
        used = _first_bytes(length)
        word = words[row] & used
        unusual_bytes = (word - _EVERY_BYTE * np.uint64(_ZERO) | word) & _HIGH_BITS & used  # under "0", or not ASCII
        plain = whole & (unusual_bytes == 0) & ~_is_keyword(word)
        words[row] = combine(seed + np.uint64(length), _cased(seed, word)) if plain else np.uint64(0)
        others += not plain
    return others


@kernel()
def hash_text(seed: np.uint64, texts: Spans, out: U64) -> bool:
    """Returns whether all of it was ASCII."""
    first_words(texts, out)
    (starts, stops, data), seen = texts, np.uint64(0)
    for row in range(len(out) if _hash_plain_words(seed, texts, out) else 0):
        if not out[row]:
            start, stop = signed(starts[row]), signed(stops[row])
            out[row] = hash_cell(seed, data, start, stop)
            for at in range(start, stop, 8):
                seen |= _word(data, at, min(stop - at, 8))
    return not seen & _HIGH_BITS


@kernel()
def hash_integer(seed: np.uint64, value: int, digits: U8) -> np.uint64:
    """The key that the same integer has as text. `digits` is 32 bytes of scratch."""
    if 0 <= value < len(_SPELLED):
        spelled = _SPELLED[np.uint64(value)]
        return combine(seed + (spelled >> np.uint64(32)), spelled & np.uint64(0xFFFFFFFF))
    rest, start, ten = np.uint64(abs(value)), 24, np.uint64(10)
    while rest:
        start -= 1
        digits[start] = np.uint64(_ZERO) + rest % ten
        rest //= ten
    if value < 0:
        start -= 1
        digits[start] = _MINUS
    return hash_bytes(seed, digits, start, 24)


@kernel()
def hash_number(seed: np.uint64, value: float, exact: float, keys: U64, row: int, digits: U8) -> bool:
    """Write a row's key. False unless the value is missing, or whole and so small that it is surely `exact`."""
    if value == value and (value != np.floor(value) or abs(value) >= exact):
        return False
    keys[row] = hash_integer(seed, signed(value), digits) if value == value else hash_bytes(seed, digits, 0, 0)
    return True


@kernel(allocates=True)
def hash_integers(seed: np.uint64, values: I64, out: U64) -> None:
    digits = np.zeros(32, np.uint8)
    for row in range(len(out)):
        out[row] = hash_integer(seed, values[row], digits)


@kernel()
def absorb(columns: U64, digests: U64) -> None:
    """Combine each row of a (columns, rows) matrix into its digest."""
    for column in columns:
        for row in range(len(digests)):
            digests[row] = combine(digests[row], column[row])


@kernel()
def _draw(seed: np.uint64, values: Array, out: Array) -> None:
    for row in range(len(out)):
        out[row] = (combine(seed, np.uint64(values[row])) >> np.uint64(11)) * 2.0**-53


def uniform(values: Array, purpose: str, seed: int) -> Array:
    """A number in [0, 1) for each integer: random in effect, yet the same in any batch or order."""
    out = np.empty(len(values))
    _draw(seed_of(f"{purpose}{seed}"), values, out)
    return out


def seed_of(column: str) -> np.uint64:
    return key_of(np.uint64(0), column)


def key_of(seed: np.uint64, text: str) -> np.uint64:
    """The key of text exactly as it stands."""
    data = np.frombuffer(text.encode(), np.uint8)
    return np.uint64(hash_bytes(seed, data, 0, len(data)))
