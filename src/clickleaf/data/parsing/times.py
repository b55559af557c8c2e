"""Columns as seconds since 1970, however they were spelled."""

import re
from dataclasses import replace
from datetime import date, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from clickleaf.data.hashing import key_of, seed_of
from clickleaf.data.parsing.arrow import as_text, fixed_width, from_spans, nulls, text_buffers
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Cells
from clickleaf.data.parsing.numbers import PER_SECOND, try_numbers
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.errors import InputError

Moment = str | float | date

_YEAR_9999 = 2.5e11
_DAY_FIRST = ("%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y", "%d-%m-%y")
_MONTH_FIRST = ("%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y", "%m-%d-%y")
_DATES = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y", *_DAY_FIRST, *_MONTH_FIRST),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    *("%a, %d %b %Y", "%A, %B %d, %Y", "%d/%b/%Y"),
)
_CLOCKS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%H:%M:%S,%f", "%I:%M:%S %p", "%I:%M %p", "%I:%M%p")
_DIGITS_ONLY = {8: ("%Y%m%d", "%y%m%d%H"), 10: ("%Y%m%d%H",), 12: ("%Y%m%d%H%M",), 14: ("%Y%m%d%H%M%S",)}
_DIGITS_ONLY |= dict.fromkeys((17, 20), ("%Y%m%d%H%M%S%f",))
_PLAUSIBLE = 6e8, 2.5e9  # 1989 to 2049
_PLAIN_EPOCHS = 6e8, 1.98e9  # no number in this range spells a plausible date
_ZONE_NAME = re.compile(r"(.*\d.*?)(?: ?\[([\w/+-]+)\]| ([A-Z]\w+/[\w/+-]+|(?![AP]M)[A-Z]{3,4}))")
_UNIX_DATE = re.compile(r"\w{3} (?P<day>\w{3} \d+) (?P<clock>[\d:]{8}) (?P<zone>\S+) (?P<year>\d{4})")
_JAVASCRIPT_DATE = re.compile(r"\w{3} (?P<day>\w{3} \d+) (?P<year>\d{4}) (?P<clock>[\d:]{8}) GMT(?P<zone>\S+).*")
# CST, IST and BST each name several zones, so they are read only where --timezone has that name at the time.
_ZONE_HOURS = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CDT": -5, "EST": -5, "EDT": -4, "CET": 1, "CEST": 2}
_ZONE_HOURS |= {
    "UTC": 0,
    "GMT": 0,
    "WET": 0,
    "WEST": 1,
    "EET": 2,
    "EEST": 3,
    "MSK": 3,
    "SGT": 8,
    "HKT": 8,
    "JST": 9,
    "KST": 9,
}
_ZONE_HOURS |= {"AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13}
_SPREADSHEET_DAYS = (30_000, 60_000)


def find_format(cells: Cells) -> str | None:
    """The strptime format that a log's times need. ISO 8601 and epoch numbers need none."""
    numbers = np.empty(len(cells))
    if pa.types.is_temporal(cells.array.type):
        return None
    if len(try_numbers(cells, numbers)) < len(cells) / 2:
        return _digits_only_format(cells, numbers)
    texts = [text for text in _distinct_texts(cells)[0] if text]
    texts = [_without_zone(text)[0] for text in texts[:: len(texts) // 2000 + 1]]
    unread = [text for text in texts if _read_text(text, (), "UTC") is None]
    formats = _formats_that_read(unread[0]) if unread else []
    if not formats:
        return None
    misses = {form: sum(_read_text(text, _kin(form), "UTC") is None for text in unread) for form in formats}
    best = [form for form in formats if misses[form] == min(misses.values())]
    if any(len({_read_text(text, _kin(form), "UTC") for form in best}) > 1 for text in unread):
        options = " or ".join(f"--time-format '{form}'" for form in best)
        raise InputError(
            f"Column {cells.name!r}: dates such as {unread[0]!r} could have the day or the month first. "
            f"Say which, with {options}."
        )
    return best[0]


def numbers_format(cells: Cells, from_1970: bool = False) -> str | None:
    """`find_format` for a later log of a model that needed none. Its first value says whether to look.

    `from_1970` lets small numbers pass as seconds, for where no model knows better.
    """
    first = np.full(1, np.nan)
    if not len(cells) or pa.types.is_temporal(cells.array.type):
        return None
    try_numbers(Cells(cells.name, cells.array[:1], cells.locate), first)
    if (
        np.isnan(first[0])
        or (from_1970 and first[0] < 1e7)
        or _PLAIN_EPOCHS[0] < _from_epoch(first)[0] < _PLAIN_EPOCHS[1]
    ):
        return None
    if (form := find_format(cells)) == "epoch" and not from_1970:
        raise cells.error(0, "is no recent time, unlike the model's. If it counts from 1970, pass --time-format epoch.")
    return form


def _digits_only_format(cells: Cells, numbers: F64) -> str | None:
    """Numbers are epoch times unless they spell dates, as 20240131 and Avazu's 14102100 do."""
    rows = np.flatnonzero(~np.isnan(numbers))
    rows = rows[:: len(rows) // 2000 + 1]
    epochs = _from_epoch(numbers := numbers[rows])
    if not len(rows) or ((epochs > _PLAIN_EPOCHS[0]) & (epochs < _PLAIN_EPOCHS[1])).all():
        return None
    texts = [text.removesuffix(".0") for text in _distinct_texts(replace(cells, array=cells.array.take(rows)))[0]]
    texts = texts if all(map(str.isdigit, texts)) else [f"{number:.0f}" for number in np.unique(numbers)]
    for form in _DIGITS_ONLY.get(len(texts[0]), ()):
        if all(_read_text(text, (form,), "UTC") is not None and _strptime(text, form) for text in texts):
            return form
    if _SPREADSHEET_DAYS[0] < numbers.min() and numbers.max() < _SPREADSHEET_DAYS[1]:
        raise InputError(
            f"Column {cells.name!r}: {numbers[0]:g} could count seconds or a spreadsheet's days. "
            "Say which, with --time-format epoch or --time-format spreadsheet."
        )
    return None if _PLAUSIBLE[0] < np.median(epochs) < _PLAUSIBLE[1] else "epoch"


def _formats_that_read(text: str) -> list[str]:
    clocks = [f"{gap}{clock}{zone}" for gap in (" ", "T", ", ", ":") for clock in _CLOCKS for zone in ("", " %z")]
    start = re.split(r"(?:,? |T|(?<=\d{4}):)\d{1,2}:", text, maxsplit=1)[0]
    dates = [form for form in _DATES if _strptime(start, form)]
    return [day + clock for day in dates for clock in ("", *clocks) if _strptime(text, day + clock)]


def _kin(form: str) -> tuple[str, ...]:
    """Spreadsheets drop seconds of 0 and the clock at midnight, so one log holds several formats."""
    day = next((day for day in _DATES if form.startswith(day)), None)
    return (form,) if day is None else (form, day, *(f"{day} {clock}" for clock in _CLOCKS))


def _strptime(text: str, form: str) -> datetime | None:
    try:
        return datetime.strptime(text, form)
    except ValueError, re.error:
        return None


def _read_text(text: str, formats: tuple[str, ...], zone: str) -> float | None:
    whole, (text, named) = text, _without_zone(text)
    moment = next(
        filter(None, (_strptime(own, form) for form in formats for own in dict.fromkeys((text, whole)))), None
    )
    if not moment and (found := _UNIX_DATE.fullmatch(text) or _JAVASCRIPT_DATE.fullmatch(text)):
        moment, named = _strptime("{day} {year} {clock}".format_map(found), "%b %d %Y %H:%M:%S"), found["zone"]
        moment = _strptime(f"{moment} {named}", "%Y-%m-%d %H:%M:%S %z") or moment
    if moment and text.isdigit() and not 1989 <= moment.year <= 2049:  # an epoch time, read as digits of a date
        return None
    try:
        moment = moment or datetime.fromisoformat(text)
        return (moment if moment.tzinfo else _in_zone(moment, named, ZoneInfo(zone))).timestamp()
    except ValueError, OverflowError, KeyError, OSError:
        return None


def _without_zone(text: str) -> tuple[str, str | None]:
    """Java writes `[Europe/Paris]` after a time, Athena ` Europe/Paris`, and others ` CET`."""
    found = None if text[-1:].isdigit() else _ZONE_NAME.fullmatch(text)
    return (found[1], found[2] or found[3]) if found else (text, None)


def _in_zone(moment: datetime, named: str | None, own: tzinfo) -> datetime:
    for local in (moment.replace(tzinfo=own), moment.replace(tzinfo=own, fold=1)):
        if named is None or local.tzname() == named:
            return local
    assert named
    return moment.replace(
        tzinfo=timezone(timedelta(hours=_ZONE_HOURS[named])) if named in _ZONE_HOURS else ZoneInfo(named)
    )


def _from_digits(array: pa.Array, zone: str) -> F64 | None:
    """Times such as 20130606124417888, all at once: they are too seldom equal to be read one by one."""
    offsets, data = text_buffers(as_text(array))
    width = int(offsets[1] - offsets[0])
    digits = data[offsets[0] : offsets[-1]]
    if width not in (14, 17, 20) or (np.diff(offsets) != width).any() or (digits - np.uint8(ord("0")) > 9).any():
        return None
    iso = np.insert(
        digits.reshape(-1, width), [4, 6, 8, 10, 12, 14][: 5 + (width > 14)], list(b"--T::.")[: 5 + (width > 14)], 1
    )
    stops = np.arange(1, len(iso) + 1) * iso.shape[1]
    timestamps = _iso_timestamps(from_spans((stops - iso.shape[1], stops, iso.ravel())))
    return None if timestamps is None else _from_timestamps(timestamps, zone)


def _distinct_texts(cells: Cells) -> tuple[list[str], Array]:
    distinct = as_text(cells.array).cast("large_string").dictionary_encode(null_encoding="encode")
    texts = [" ".join((text or "").split()) for text in distinct.dictionary.to_pylist()]
    return [re.sub(" ?(UTC|GMT)$", " +0000", text) for text in texts], fixed_width(distinct.indices, np.int32)


def read_times(cells: Cells, form: str | None, zone: str) -> F64:
    """Times that name no offset are local to `zone`. A log need not spell them as the training log did."""
    times = _try_times(cells, form, zone)
    if np.isnan(times).all() and nulls(cells.array).sum() < len(times):
        times = _try_times(cells, find_format(cells), zone)
    cells.require(
        np.abs(times) < _YEAR_9999,
        "is not a time. Use ISO 8601 or epoch seconds, or give the spelling with --time-format. "
        "A zone such as CST needs its --timezone.",
    )
    return times


def read_optional_times(cells: Cells, form: str | None, zone: str) -> F64:
    """NaN where a cell is missing, or holds the 0 that some systems write for no time."""
    missing = nulls(cells.array)
    if not pa.types.is_temporal(cells.array.type):
        seed = seed_of("")
        missing = missing | np.isin(read_keys(cells, seed), [key_of(seed, text) for text in ("", "0", "NaT")])
    times = np.full(len(cells), np.nan)
    if len(rows := np.flatnonzero(~missing)):
        given = replace(cells, array=cells.array.take(rows), locate=lambda row: cells.locate(int(rows[row])))
        times[rows] = read_times(given, form, zone)
    return times


def _try_times(cells: Cells, form: str | None, zone: str) -> F64:
    array = cells.array
    if pa.types.is_date(array.type):
        array = array.cast(pa.timestamp("s"))
    if pa.types.is_timestamp(array.type):
        return _from_timestamps(array, zone)
    if not form or "%" not in form:
        if (timestamps := _iso_timestamps(array)) is not None:
            return _from_timestamps(timestamps, zone)
        numbers = np.empty(len(cells))
        if len(try_numbers(cells, numbers)) <= len(cells) / 2:
            if form == "spreadsheet":
                return _from_local(np.round((numbers - 25_569) * 86_400), zone)
            return _from_epoch(numbers)
    if form and form.startswith("%Y%m%d%H%M%S") and len(array) and (times := _from_digits(array, zone)) is not None:
        return times
    texts, codes = _distinct_texts(cells)
    formats = _kin(form) if form else ()
    return np.array([_read_text(text, formats, zone) for text in texts], np.float64)[codes]


def _from_epoch(numbers: Array) -> F64:
    """Seconds, or milli-, micro- or nanoseconds, by their size."""
    size = np.abs(numbers)
    return np.asarray(numbers / 1000.0 ** (1 * (size > 1e11) + (size > 1e14) + (size > 1e17)))


def read_one_time(value: object, form: str | None, zone: str) -> float:
    """NaN unless it is plainly an epoch number or ISO 8601."""
    time = None
    if type(value) in (int, float) and form in (None, "epoch"):
        time = float(_from_epoch(np.array(value, np.float64)))
        time = time if form or _PLAIN_EPOCHS[0] < time < _PLAIN_EPOCHS[1] else None
    elif isinstance(value, str) and value[4:5] == "-" and form in (None, "epoch"):
        time = _read_text(value, (), zone)
    return time if time is not None and abs(time) < _YEAR_9999 else np.nan


def _iso_timestamps(array: pa.Array) -> pa.Array | None:
    for timestamp in (pa.timestamp("ns"), pa.timestamp("ns", "UTC")):
        if "string" not in str(array.type):
            break
        try:
            array.slice(0, 1).cast(timestamp)  # a cast that fails on every value is slow to say so
            return array.cast(timestamp)
        except pa.ArrowInvalid:
            continue
    return None


def _from_timestamps(array: pa.Array, zone: str) -> F64:
    times = fixed_width(array.view(pa.int64()), np.int64) / PER_SECOND[array.type.unit]
    times[nulls(array)] = np.nan
    return times if array.type.tz else _from_local(times, zone)


def _offsets(times: F64, zone: str, local: bool) -> F64 | float:
    """The zone's offset from UTC at each time. It changes only on a quarter hour."""
    if zone == "UTC":
        return 0.0
    quarters, codes = np.unique(np.nan_to_num(times).clip(0, _YEAR_9999) // 900, return_inverse=True)
    info = ZoneInfo(zone)
    read_in = ZoneInfo("UTC") if local else info
    moments = (datetime.fromtimestamp(quarter * 900, read_in).replace(tzinfo=info) for quarter in quarters)
    return np.array([offset.total_seconds() if (offset := m.utcoffset()) else 0.0 for m in moments])[codes]


def _from_local(times: F64, zone: str) -> F64:
    return times - _offsets(times, zone, local=True)


def to_local(times: F64, zone: str) -> F64:
    return times + _offsets(times, zone, local=False)


def read_moment(moment: Moment, option: str, zone: str) -> float:
    """One time that the user gave, such as --since."""
    text = pa.array([str(moment)], pa.string())
    cells = Cells(option, text, lambda row: "The options")
    return float(read_times(cells, find_format(cells), zone)[0])


def spell(time: float, zone: str) -> str:
    return datetime.fromtimestamp(time, ZoneInfo(zone)).isoformat(" ", "seconds")
