"""Telling what each column of a log is, from a sample of its rows."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
import pyarrow as pa
from msgspec.structs import replace

from clickleaf.config.training import NO_GROUP, Config
from clickleaf.data.column_kinds import column_of, has_fractions, is_time, kind_of, vector_length
from clickleaf.data.filling import OTHER_NAMESPACES
from clickleaf.data.hashing import key_of, seed_of
from clickleaf.data.log import COVERAGE, Log
from clickleaf.data.lookup import table_columns
from clickleaf.data.pair_search import derived_columns
from clickleaf.data.parsing import labels
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Cells, Chunk, fold, no_column
from clickleaf.data.parsing.times import find_format
from clickleaf.data.readers.base import RULES
from clickleaf.data.readers.dialect import CRITEO_CATEGORIES
from clickleaf.data.readers.formats import format_of, is_sparse
from clickleaf.data.schema import MAX_COLUMNS, Column, Kind, Schema
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError, listed, suggest

MAX_CLASSES = 100_000
_MOST_CHUNKS_SEARCHED = 100
OWN_COLUMNS = {"true_p", "click_delay", "request_id", "logged_p", "propensity", "model_version", COVERAGE, "shadow_p"}
OWN_COLUMNS |= {"history_readings", "was_shown", "shown_at", "heartbeat"}
OWN_COLUMNS |= {f"joined.{stamp}" for stamp in ("partition", "at", "row", "slot")}
POSITION = "position"
_INDEX_NAME = re.compile(r"Unnamed: \d+|__index_level_\d+__|__null_dask_index__")


def infer_schema(log: Log) -> Schema:
    config = _with_format_defaults(log)
    if not config.label:
        raise InputError("Name the column to predict, with --label.")
    roles = {
        "the label": config.label,
        "the impressions of each row": config.out_of,
        "the weight": config.weight,
        "the time": config.time,
        "when the outcome came": config.label_time,
        "the value of a positive": config.value,
        "the position, learned as a separate term": config.position,
        "a baseline to compare with": config.baseline,
    }
    bare = Schema(config, [], rules=RULES)
    chunks = log.sample([spelling for name in roles.values() if name for spelling in bare.spellings(name)])
    present = _column_names(chunks, config)
    if present and config.lookup:
        bare, present = _with_table_columns(bare, log.name, present, chunks)
    by_folded = {fold(name): name for name in present}
    later: dict[str, list[Chunk]] = {}

    def resolve(name: str) -> str:
        if name not in present and fold(name) not in by_folded:
            raise no_column(log.name, name, present)
        return name if name in present else by_folded[fold(name)]

    def sample(name: str) -> list[Cells]:
        found = (bare.find(chunk, name) for chunk in later.get(name, chunks))
        return [cells for cells in found if cells]

    if present:
        resolve(config.label)
    if not any(chunks):
        raise InputError(f"{log.name} has no rows.")
    if chunks[0].sparse is not None:
        return _with_labels(_sparse_schema(config, chunks), log, chunks)
    unused = {name: "written by clickleaf" for name in present if fold(name) in OWN_COLUMNS}
    if {"logged_p", COVERAGE} <= by_folded.keys():  # an export, whose slots and labels no request has
        stated_names = set(map(fold, (*config.categorical, *config.numeric)))
        unused |= {
            by_folded[name]: "written by clickleaf" for name in {POSITION, "click"} & by_folded.keys() - stated_names
        }
    unused |= {name: "a frame's index" for name in present if _INDEX_NAME.fullmatch(name)}
    unused |= {resolve(name): "ignored" for name in config.ignore}
    unused |= {resolve(name): role for role, name in roles.items() if name}
    stated: dict[str, Kind] = {resolve(name): "category" for name in config.categorical}
    stated |= {resolve(name): "number" for name in config.numeric}
    stated |= {resolve(name): "text" for name in config.text}
    stated |= {resolve(name): "set" for name in config.sets}
    if not log.has_pipe:
        settled = {*unused, *stated}
        empty = [name for name in present if name not in settled and not any(map(_has_values, sample(name)))]
        later |= _where_values_begin(log, bare, empty)
    columns = []
    for name in present:
        if name in unused:
            continue
        if name not in stated and (reason := _why_unusable(sample(name))):
            unused[name] = reason
        else:
            columns.append(column_of(name, stated.get(name) or kind_of(name, sample(name)), sample(name)))
    columns += derived_columns(config, columns, sample)
    if config.time:
        config = replace(config, time_format=config.time_format or _time_format(sample(config.time)))
        columns += [Column(f"{config.time}.{part}", "integer", part) for part in ("hour", "weekday")]
    if not 0 < len(columns) <= MAX_COLUMNS:
        raise InputError(f"{log.name} has {len(columns)} feature columns; from 1 to {MAX_COLUMNS} are allowed.")
    for name in (*config.historical, *config.contextual, *config.allow):
        resolve(name)
    if config.group and fold(config.group) != NO_GROUP:
        resolve(config.group)
    return _with_labels(replace(bare, config=config, columns=columns, unused=unused), log, chunks)


def _with_table_columns(bare: Schema, log: str, present: list[str], chunks: list[Chunk]) -> tuple[Schema, list[str]]:
    """A schema that looks columns up, and the names of the log's columns with those of its side tables."""
    in_tables = set(map(fold, table_columns(bare.tables, ())))
    bare = replace(bare, also_in_tables=[name for name in present if fold(name) in in_tables])
    names = list(present)
    for count, table in enumerate(bare.tables, 1):
        if fold(table.key) not in map(fold, names):
            raise no_column(log, table.key, names)
        ids = [cells for chunk in chunks if (cells := bare.find(chunk, table.key)) and _has_values(cells)]
        if ids and all((table.places(cells) < 0).all() for cells in ids):
            raise InputError(
                f"{table.chunk.source} has none of the first values of {table.key!r} in the log, such as "
                f"{listed(labels.texts_at(ids[0], np.arange(min(len(ids[0]), 3))))}. Are they spelled alike?"
            )
        names = [*present, *table_columns(bare.tables[:count], set(map(fold, present)))]
    return bare, list(dict.fromkeys(names))


def _sparse_schema(config: Config, chunks: list[Chunk]) -> Schema:
    """A namespace is a column, whatever its name."""
    names = list(dict.fromkeys(name for chunk in chunks for name in chunk.namespaces))
    stated = (*config.ignore, *config.historical, *config.contextual, *config.allow)
    for name in filter(None, (*stated, config.time, config.position, config.out_of, config.baseline, config.value)):
        if name not in (*names, *chunks[0].columns) or name not in stated:
            raise no_column("Sparse text", name, names)
    if config.lookup or config.matches:
        raise InputError("--lookup and `matches` need a log with named columns, and not sparse text.")
    unused = {"label": "the label"} | {name: "the weight" for name in [config.weight] if name}
    columns = [Column(name, "sparse") for name in (*names, OTHER_NAMESPACES) if name not in config.ignore]
    return Schema(config, columns, unused | dict.fromkeys(config.ignore, "ignored"), rules=RULES)


def _with_labels(schema: Schema, log: Log, chunks: list[Chunk]) -> Schema:
    """With what its labels and weights mean."""
    config = schema.config

    def sample(name: str | None) -> list[Cells]:
        return list(filter(None, (chunk.find(schema.spellings(name or "")) for chunk in chunks)))

    if config.weight:
        schema.weight_unit = _weight_unit(sample(config.weight))
    if config.many_classes:
        schema.classes = _classes(log, schema)
    elif config.positive is not None:
        schema.negative = _other_label(config.positive, sample(config.label))
    if config.weight and not config.out_of and not config.many_classes:
        schema.negative_weight = _negative_weight(*map(np.concatenate, zip(*map(schema.outcomes, chunks), strict=True)))
    return schema


def _with_format_defaults(log: Log) -> Config:
    config = log.config
    form = format_of(log.files[0], config.format) if log.files else config.format
    if is_sparse(form):
        return replace(config, format=form, label="label", weight="weight" if form == "vw" else None)
    if form == "criteo":
        stated = {*config.categorical, *config.numeric}
        hashed = tuple(name for name in CRITEO_CATEGORIES if name not in stated)
        return replace(config, label=config.label or "label", categorical=config.categorical + hashed)
    return config


def _column_names(chunks: list[Chunk], config: Config) -> list[str]:
    """In order of appearance, with an alias under the name that it stands for."""
    canonical = {fold(alias): name for name, aliases in config.aliases.items() for alias in aliases}
    names: dict[str, str] = {}
    for chunk in chunks:
        folded = Counter(map(fold, chunk.columns))
        for found in chunk.columns:
            name = canonical.get(fold(found), found)
            names.setdefault(fold(name) if folded[fold(found)] == 1 else f"={name}", name)
    return list(dict.fromkeys(names.values()))


def _has_values(cells: Cells) -> bool:
    if pa.types.is_nested(cells.array.type):
        return bool(cells.array.null_count < len(cells))
    glances = (Cells(cells.name, array, cells.locate) for array in (cells.array[:20], cells.array))
    return any((read_keys(some, seed_of("")) != key_of(seed_of(""), "")).any() for some in glances)


def _where_values_begin(log: Log, bare: Schema, empty: list[str]) -> dict[str, list[Chunk]]:
    """A column that was added later says nothing of its kind in the first rows."""
    found: dict[str, list[Chunk]] = {}
    for chunk in islice(log.chunks([bare.config.label or ""]), _MOST_CHUNKS_SEARCHED if empty else 0):
        for name in empty:
            if len(found.get(name, ())) < 2 and (cells := bare.find(chunk, name)) and _has_values(cells):
                found.setdefault(name, []).append(chunk)
        if all(len(found.get(name, ())) == 2 for name in empty):
            break
    return {name: chunks[::-1] for name, chunks in found.items()}


def _why_unusable(sample: list[Cells]) -> str | None:
    if any(map(is_time, sample)):
        return "a time: name it with --time to use it"
    if has_fractions(sample) and not vector_length(sample):
        return "lists of fractions that differ in length: a vector needs one length"
    return None


def _weight_unit(sample: list[Cells]) -> float:
    """Weights count impressions. Those that average far under 1 were normalised, and are scaled back."""
    mean = float(np.concatenate([labels.read_amounts(cells, "a weight") for cells in sample] or [np.ones(1)]).mean())
    return mean if 0 < mean < 0.25 else 1.0


def _negative_weight(clicks: F64, trials: F64) -> float:
    """Negatives that all weigh k were sampled 1 in k. Learned as k rows each, they would soon be memorised."""
    negatives, positives = trials[clicks == 0], trials[clicks > 0]
    even = len(negatives) and len(positives) and np.ptp(negatives) == np.ptp(positives) == 0
    return max(float(negatives[0] / positives[0]), 1.0) if even else 1.0


def _time_format(sample: list[Cells]) -> str | None:
    return next(filter(None, map(find_format, sample)), None)


def _other_label(positive: str, sample: list[Cells]) -> str | None:
    counts: Counter[str] = Counter()
    for cells in sample:
        texts, codes = labels.distinct_labels(cells)
        counts.update({text.casefold(): int(count) for text, count in zip(texts, np.bincount(codes), strict=True)})
    wanted = labels.label_keys([positive.casefold()])[0]
    others = [text for text, _ in counts.most_common() if text and labels.label_keys([text])[0] != wanted]
    if len(others) > 1 and len(others) == len(counts):
        raise InputError(f"No label is {positive!r}, which --positive names. {suggest(positive, others)}")
    return others[0] if others else None


def _classes(log: Log, bare: Schema) -> list[str]:
    """Every class must be known before learning starts, which takes a pass over the labels."""
    if log.has_pipe:
        raise InputError("A label with many classes takes two passes, so it cannot come from a pipe.")
    label = bare.config.label or ""
    found: dict[int, str] = {}

    for pairs in log.stream(_labels_in, bare):
        found.update(pairs)
        if len(found) > MAX_CLASSES:
            raise InputError(f"Column {label!r} has over {MAX_CLASSES:,} classes, which is the limit.")
    if len(found) < 2:
        raise InputError(f"Column {label!r} has one class only, {listed(found.values())}: nothing to learn.")
    return sorted(found.values(), key=lambda text: text.zfill(24) if text.isdigit() else text)


def _labels_in(log: Log, bare: Schema) -> Iterator[dict[int, str]]:
    label, untimed = bare.config.label or "", replace(bare.config, time=None, label_delay=None, lookup=())

    def distinct(batch: object, chunk: Chunk, rows: object) -> dict[int, str]:
        texts = [text for text in labels.distinct_labels(bare.cells(chunk, label))[0] if text]
        return dict(zip(labels.label_keys(texts).tolist(), texts, strict=True))

    return log.but(config=untimed, since=None, until=None).map(
        Schema(untimed, [], rules=RULES), distinct, False, [label]
    )
