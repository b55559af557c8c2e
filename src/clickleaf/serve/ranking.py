"""Scoring and ordering candidates with one version of a model."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from clickleaf.config.serving import SHORTLIST
from clickleaf.data.batch import Batch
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


class Ranker:
    def __init__(
        self,
        model: ClickModel,
        version: str,
        catalog: Catalog | None = None,
        shortlist: int = SHORTLIST,
        towers: Towers | None = None,
    ) -> None:
        self.model, self.version, self.catalog, self.shortlist = model, version, catalog, shortlist
        self.random, self.towers = np.random.default_rng(), towers
        if catalog:
            self._items, self._item_columns = catalog.batch(model.schema), catalog.columns_of(model.schema)
            self._item_fields = dict.fromkeys(catalog.fields_of(model.schema))
            if not towers and len(self._items) > shortlist:
                self.towers = Towers(model, self._items, self._item_columns)

    def with_time(self, row: Row) -> Row:
        """A row that gives no time is scored as of now."""
        name, history = self.model.config.time, self.model.history
        if not name or name in map(self.model.schema.own_name, row):
            return row
        return {**row, name: max(time.time(), (history and history.known_until) or 0) if history else time.time()}

    def predict(self, rows: list[Row], show: Callable[[ClickModel, Batch, F64], None] = lambda *_: None) -> F64:
        if not rows:
            return np.empty(0)
        p = self.model.probabilities(batch := batch_of(self.model.schema, rows, self.with_time({}), "rows"))
        show(self.model, batch, p)
        return p

    def rank(self, request: Rank, explore: bool) -> Ranked | None:
        """None if there is no candidate."""
        context = self.with_time(request.context)
        if request.candidates == []:
            return None
        batch, bids, identify, features = (
            self._from_catalog(request, context) if self.catalog else self._inline(request, context)
        )
        if not len(bids):
            return None
        batch = self.model.read(batch)
        logits = self.model.score(batch)
        p = sigmoid(logits)
        top = min(request.top or (len(p) if request.candidates else _DEFAULT_TOP), len(p))
        if explore:
            order, propensities = self._thompson(batch, logits, bids, top)
        else:
            order, propensities = np.argsort(-(bids + _LEAST_BID) * p, kind="stable")[:top], np.ones(top)
        items = list(map(Item, identify(order), p[order].tolist(), (bids * p)[order].tolist()))
        return Ranked(
            items, batch, p, order, propensities, lambda row: in_context(self.model.schema, context, features(row))
        )

    def _thompson(self, batch: Batch, logits: F64, bids: F64, top: int) -> tuple[I64, F64]:
        drawn = draw_logits(logits, self.model.spread(batch, steady=True), self.random, _DRAWS)
        orders = np.argsort(-bids * sigmoid(drawn), axis=1)[:, :top]
        return orders[0], (orders == orders[0]).mean(axis=0)

    def _inline(
        self, request: Rank, context: Row
    ) -> tuple[Batch, F64, Callable[[I64], list[Any]], Callable[[int], Row]]:
        rows: list[Any] = request.candidates or []
        if request.filter or not rows or set(map(type, rows)) != {dict}:
            raise InputError("candidates: each must be an object with its features, since the server has no --catalog.")
        ids = _ids(rows)
        batch = batch_of(self.model.schema, rows, context, "candidates")
        return (
            batch,
            _comparable(_bids(rows, np.full(len(rows), np.nan))),
            lambda order: [ids[n] for n in order.tolist()],
            rows.__getitem__,
        )

    def _from_catalog(
        self, request: Rank, context: Row
    ) -> tuple[Batch, F64, Callable[[I64], list[Any]], Callable[[int], Row]]:
        catalog, schema = self.catalog, self.model.schema
        assert catalog
        places, bids = np.arange(len(catalog.bids)), catalog.bids
        if request.candidates:
            rows = [row if isinstance(row, dict) else {ITEM: row} for row in request.candidates]
            if any(row.keys() - {ITEM, BID} for row in rows):
                return self._inline(request, context)
            places = catalog.places(_ids(rows))
            bids = _bids(rows, catalog.bids[places])
        if request.filter:
            allowed = catalog.eligible(request.filter)[places]
            places, bids = places[allowed], bids[allowed]
        bids = _comparable(bids)
        shared = batch_of(schema, [self._item_fields], context, "context")
        count = max(self.shortlist, request.top or 0)
        if self.towers and len(places) > count:
            kept = self.towers.shortlist(shared, places if request.candidates or request.filter else None, bids, count)
            places, bids = places[kept], bids[kept]
        batch = paired(schema, shared, self._items.take(places), self._item_columns)
        return (
            batch,
            bids,
            lambda order: [catalog.ids[n].as_py() for n in places[order]],
            lambda row: catalog.row(places[row]),
        )


def draw_logits(logits: F64, spreads: F64, random: np.random.Generator, draws: int) -> F64:
    """Draws from the posterior, with a request's candidates along the last axis.

    Doubt that all of them share cannot change their order, so it is left out.
    """
    own = np.sqrt(spreads**2 - (spreads**2).min(axis=-1, keepdims=True))
    return np.asarray(logits + own * random.standard_normal((draws, *logits.shape), np.float32))


def _ids(rows: list[Row]) -> list[Any]:
    ids = [row.get(ITEM) for row in rows]
    if not set(map(type, ids)) <= {str, int}:
        at = next(n for n, value in enumerate(ids) if type(value) not in (str, int))
        raise InputError(f"candidates[{at}] needs an {ITEM!r}, as text or a whole number.")
    if len(set(map(str, ids))) < len(ids):
        raise InputError(f"candidates: two have the same {ITEM!r}, so their clicks could not be told apart.")
    return ids


def _bids(rows: list[Row], defaults: F64) -> F64:
    given = [
        row[BID] if BID in row else row.get("Bid", row.get("BID", default))
        for row, default in zip(rows, defaults.tolist(), strict=True)
    ]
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
