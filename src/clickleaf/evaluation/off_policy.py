"""How a model's own choices would have done, estimated from traffic that another policy chose."""

from typing import Any

import msgspec
import numpy as np

from clickleaf.config.tools import OffPolicy
from clickleaf.data.batch import Batch
from clickleaf.data.parsing.categories import read_keys
from clickleaf.data.parsing.chunk import Chunk
from clickleaf.data.parsing.numbers import read_numbers
from clickleaf.data.source import Data
from clickleaf.metrics import Interval
from clickleaf.model.click_model import ClickModel
from clickleaf.model.pairing import paired
from clickleaf.runtime import parallel, progress
from clickleaf.runtime.arrays import F64, Array
from clickleaf.runtime.errors import InputError

MAX_ITEMS = 2000


class PolicyValue(msgspec.Struct, frozen=True):
    rows: int
    matched: int
    """Rows where the model would have shown the logged item in the logged slot."""
    logged_click_rate: float
    click_rate: Interval


def policy_value(
    model: Any, data: Data, item: str = OffPolicy.item, propensity: str = OffPolicy.propensity, **reading: Any
) -> PolicyValue:
    """Inverse propensity scoring of the policy that fills the slots with the log's items, likeliest first."""
    if not isinstance(model, ClickModel):
        raise InputError("Only a click model can choose items.")
    schema = model.schema

    def chances(chunk: Chunk) -> F64:
        cells = schema.cells(chunk, propensity)
        values = read_numbers(cells)
        cells.require((values > 0) & (values <= 1), "is not a propensity, which is above 0 and at most 1.")
        return values

    passthrough: dict[str, Any] = {
        item: lambda chunk: read_keys(schema.cells(chunk, item), np.uint64(0)),
        propensity: chances,
    }
    log = Batch.concatenate(list(model.open(data, **reading).batches(schema, passthrough)))
    _, first, logged = np.unique(log.passthrough[item], return_index=True, return_inverse=True)
    if len(first) > MAX_ITEMS:
        raise InputError(f"Column {item!r} has {len(first):,} items, and {MAX_ITEMS:,} is the limit.")
    items = log.take(first)
    as_first, places_of = items.take(logged), schema.record_places
    own = [  # the columns that follow from the item
        name
        for name, (number, key) in places_of.items()
        if (key < 0 or _equal(as_first.keys[key], log.keys[key]))
        and (number < 0 or _equal(as_first.numbers[number], log.numbers[number]))
    ]
    own += [name for name, parts in schema.vector_rows.items() if _equal(as_first.numbers[parts], log.numbers[parts])]
    for place, column in enumerate(schema.bag_columns):
        one, other = (rows.bags.only(rows.bags.columns == place) for rows in (as_first, log))
        own += [column.name] * (_equal(one.offsets, other.offsets) and _equal(one.keys, other.keys))
    slots = (
        np.searchsorted(model.position_bias.positions, log.slot) * ~np.isnan(log.slot)
        if model.position_bias
        else np.zeros(len(log))
    )
    places = np.empty(len(log))
    for span in progress.counting(
        [range(s.start, s.stop) for s in parallel.spans(len(log), 1 + 50_000 // len(items))], "Ranking", len(log)
    ):
        rows = paired(
            schema, log.take(np.repeat(span, len(items))), items.take(np.tile(np.arange(len(items)), len(span))), own
        )
        order = np.argsort(-model.score(model.read(rows)).reshape(len(span), -1), axis=1, kind="stable")
        places[span] = (order == logged[span, None]).argmax(axis=1)
    clicks, trials = log.true_counts()
    gains = (places == slots) * clicks / log.passthrough[propensity]
    value = float(gains.sum() / trials.sum())
    margin = 1.96 * float(np.sqrt(np.square(gains - value * trials).sum()) / trials.sum())
    # With few clicks among the matches the normal interval is too narrow, so it spans at least three more.
    unseen = 3 / max(int((places == slots).sum()), 1)
    interval = Interval(value, max(value - margin, 0), min(value + max(margin, unseen), 1))
    return PolicyValue(len(log), int((places == slots).sum()), float(clicks.sum() / trials.sum()), interval)


def _equal(one: Array, other: Array) -> bool:
    return np.array_equal(one, other, equal_nan=True)
