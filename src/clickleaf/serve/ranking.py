"""Scoring and ordering candidates with one version of a model."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from clickleaf.config.serving import SHORTLIST
from clickleaf.data.batch import Batch
from clickleaf.data.json_rows import JsonRows
from clickleaf.join.event_format import ITEM
from clickleaf.metrics import sigmoid
from clickleaf.model.click_model import ClickModel
from clickleaf.model.pairing import paired
from clickleaf.runtime.arrays import F64, I64, Array
from clickleaf.runtime.errors import InputError
from clickleaf.serve.catalog import BID, Catalog
from clickleaf.serve.messages import Item, Rank, Row
from clickleaf.serve.rows import batch_of, in_context
from clickleaf.serve.towers import Towers

_DRAWS = 200
_LEAST_BID = 1e-200  # so that items without one are still ordered by p
_DEFAULT_TOP = 10  # of a whole catalog


@dataclass(frozen=True)
class Ranked:
    items: list[Item]
    batch: Batch
    p: F64
    order: I64
    """The returned items' rows of `batch`."""
    propensities: F64
    """For each returned item, the chance that it would get its slot."""
    features: Callable[[int], Row]
    then: Ranked | None = None
    """The same items as the model of conversions saw them."""


class _Candidates(NamedTuple):
    batch_for: Callable[[Ranker], Batch]
    bids: F64
    ids: Callable[[I64], list[Any]]
    features: Callable[[int], Row]


class FirstStage(NamedTuple):
    """What shortlists a large catalog."""

    towers: Towers | None
    worth: F64
    """For each item, what multiplies a click's p in a typical context."""


class Ranker:
    def __init__(
        self,
        model: ClickModel,
        version: str,
        catalog: Catalog | None = None,
        shortlist: int = SHORTLIST,
        first_stage: FirstStage | None = None,
        follows_clicks: bool = False,
    ) -> None:
        self.model, self.version, self.catalog, self.shortlist = model, version, catalog, shortlist
        self.random, self.first_stage = np.random.default_rng(), first_stage
        if catalog:
            self._items, self._item_columns = catalog.batch(model.schema), catalog.columns_of(model.schema)
            self._item_fields = dict.fromkeys(catalog.fields_of(model.schema))
            if not first_stage and len(self._items) > shortlist:
                towers = None if follows_clicks else Towers(model, self._items, self._item_columns)
                self.first_stage = FirstStage(towers, self._typical_worth(follows_clicks))

    def _typical_worth(self, follows_clicks: bool) -> F64:
        model, worth = self.model, np.ones(len(self._items))
        if not follows_clicks and not model.values:
            return worth
        assert model.probe is not None
        rows = paired(model.schema, model.probe.take(slice(0, 1)), self._items, self._item_columns)
        return (model.probabilities(rows) if follows_clicks else worth) * (model.values(rows) if model.values else 1)

    def with_time(self, row: Row) -> Row:
        """A row that gives no time is scored as of now."""
        name = self.model.config.time
        if not name or name in map(self.model.schema.own_name, row):
            return row
        return {**row, name: self.now()}

    def now(self) -> float:
        history = self.model.history
        return max(time.time(), history.known_until or 0) if history else time.time()

    def predict(self, rows: list[Row], show: Callable[[ClickModel, Batch, F64], None] = lambda *_: None) -> F64:
        if not rows:
            return np.empty(0)
        p = self.model.probabilities(batch := self._batch_of(rows))
        show(self.model, batch, p)
        return p

    def values(self, rows: list[Row]) -> list[float] | None:
        if not self.model.values:
            return None
        return list(self.model.values(self._batch_of(rows)).tolist()) if rows else []

    def _batch_of(self, rows: list[Row]) -> Batch:
        return batch_of(self.model.schema, rows, self.with_time({}), "rows")

    def rank(self, request: Rank, explore: bool, then: Ranker | None = None) -> Ranked | None:
        """None if there is no candidate. `then` has the model of conversions."""
        if request.candidates == []:
            return None
        candidates = self._from_catalog(request, then) if self.catalog else self._inline(request)
        if not len(worth := candidates.bids):
            return None
        last = batch = self.model.read(candidates.batch_for(self))
        logits = self.model.score(batch)
        p, figures = sigmoid(logits), {}
        if then:
            last = then.model.read(candidates.batch_for(then))
            figures["p_conversion"] = sigmoid(then.model.score(last))
        if values := (then or self).model.values:
            figures["value"] = values(last)
        worth = math.prod(figures.values(), start=worth)
        top = min(request.top or (len(p) if request.candidates else _DEFAULT_TOP), len(p))
        if explore:
            order, propensities = self._thompson(batch, logits, worth, top)
        else:
            order, propensities = np.argsort(-(worth + _LEAST_BID) * p, kind="stable")[:top], np.ones(top)
        items = list(map(Item, candidates.ids(order), p[order].tolist(), (worth * p)[order].tolist(), strict=True))
        for name, column in figures.items():
            for item, figure in zip(items, column[order].tolist(), strict=True):
                setattr(item, name, figure)

        def seen_by(ranker: Ranker, rows: Batch, own: F64, second: Ranked | None = None) -> Ranked:
            schema, context = ranker.model.schema, ranker.with_time(request.context)
            return Ranked(
                items,
                rows,
                own,
                order,
                propensities,
                lambda n: in_context(schema, context, candidates.features(n)),
                second,
            )

        return seen_by(self, batch, p, seen_by(then, last, figures["p_conversion"]) if then else None)

    def _thompson(self, batch: Batch, logits: F64, bids: F64, top: int) -> tuple[I64, F64]:
        drawn = draw_logits(logits, self.model.spread(batch, steady=True), self.random, _DRAWS)
        orders = np.argsort(-bids * sigmoid(drawn), axis=1)[:, :top]
        return orders[0], (orders == orders[0]).mean(axis=0)

    def _inline(self, request: Rank) -> _Candidates:
        rows: Sequence[Any] = request.candidates or []
        if request.filter or not rows or not (isinstance(rows, JsonRows) or set(map(type, rows)) == {dict}):
            raise InputError("candidates: each must be an object with its features, since the server has no --catalog.")
        ids = _ids(rows)
        return _Candidates(
            lambda ranker: batch_of(ranker.model.schema, rows, ranker.with_time(request.context), "candidates"),
            _comparable(_bids(rows, np.full(len(rows), np.nan))),
            lambda order: [ids[n] for n in order.tolist()],
            rows.__getitem__,
        )

    def _context(self, request: Rank) -> Batch:
        return batch_of(self.model.schema, [self._item_fields], self.with_time(request.context), "context")

    def _from_catalog(self, request: Rank, then: Ranker | None) -> _Candidates:
        catalog = self.catalog
        assert catalog
        places, bids = np.arange(len(catalog.bids)), catalog.bids
        if request.candidates:
            rows = [row if isinstance(row, dict) else {ITEM: row} for row in request.candidates]
            if any(row.keys() - {ITEM, BID} for row in rows):
                return self._inline(request)
            places = catalog.places(_ids(rows))
            bids = _bids(rows, catalog.bids[places])
        if request.filter:
            allowed = catalog.eligible(request.filter)[places]
            places, bids = places[allowed], bids[allowed]
        bids, shared, count = _comparable(bids), self._context(request), max(self.shortlist, request.top or 0)
        if self.first_stage and self.first_stage.towers and len(places) > count:
            among = places if request.candidates or request.filter else None
            worth = ((then or self).first_stage or self.first_stage).worth
            kept = self.first_stage.towers.shortlist(
                shared, among, bids * (worth if among is None else worth[among]), count
            )
            places, bids = places[kept], bids[kept]

        def batch_for(ranker: Ranker) -> Batch:
            context = shared if ranker is self else ranker._context(request)
            return paired(ranker.model.schema, context, ranker._items.take(places), ranker._item_columns)

        return _Candidates(
            batch_for,
            bids,
            lambda order: [catalog.ids[n].as_py() for n in places[order]],
            lambda n: catalog.row(places[n]),
        )


def draw_logits(logits: F64, spreads: F64, random: np.random.Generator, draws: int) -> F64:
    """Draws from the posterior, with a request's candidates along the last axis.

    Doubt that all of them share cannot change their order, so it is left out.
    """
    own = np.sqrt(spreads**2 - (spreads**2).min(axis=-1, keepdims=True))
    return np.asarray(logits + own * random.standard_normal((draws, *logits.shape), np.float32))


def _ids(rows: Sequence[Row]) -> list[Any]:
    ids = rows.column(ITEM) if isinstance(rows, JsonRows) and ITEM in rows.places else [row.get(ITEM) for row in rows]
    if not (types := set(map(type, ids))) <= {str, int}:
        at = next(n for n, value in enumerate(ids) if type(value) not in (str, int))
        raise InputError(f"candidates[{at}] needs an {ITEM!r}, as text or a whole number.")
    if len(set(map(str, ids) if len(types) > 1 else ids)) < len(ids):
        raise InputError(f"candidates: two have the same {ITEM!r}, so their clicks could not be told apart.")
    return ids


def _bids(rows: Sequence[Row], defaults: F64) -> F64:
    if not isinstance(rows, JsonRows):
        given = [
            row[BID] if BID in row else row.get("Bid", row.get("BID", default))
            for row, default in zip(rows, defaults.tolist(), strict=True)
        ]
    elif spelled := next((name for name in (BID, "Bid", "BID") if name in rows.places), None):
        given = rows.column(spelled)
    else:
        return defaults
    bad: Array = np.array(
        [type(bid) not in (int, float, type(None)) or (bid or 0) < 0 or (bid or 0) >= 1e15 for bid in given]
    )
    if bad.any():
        raise InputError(f"candidates[{bad.argmax()}]: {BID!r} must be a number from 0 to 1e15.")
    return np.array(given, np.float64)


def _comparable(bids: F64) -> F64:
    """Where any item has a bid, one without scores 0: its bare p would be in other units."""
    absent = np.isnan(bids)
    return np.where(absent, float(absent.all()), bids)
