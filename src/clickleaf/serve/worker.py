"""What one worker process does for each request, apart from HTTP."""

import logging
import threading
import time
import uuid
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clickleaf.config.serving import CONVERSIONS, ServerSettings
from clickleaf.data import json_rows
from clickleaf.data.lookup import side_tables
from clickleaf.data.readers.paths import name_of
from clickleaf.join.event_format import ITEM, REQUEST, SHOWN_AT, TIME
from clickleaf.join.events import VALUE
from clickleaf.model import file
from clickleaf.model.click_model import ClickModel
from clickleaf.runtime.arrays import F64
from clickleaf.runtime.errors import InputError
from clickleaf.serve import deadlines, instruments, tensors
from clickleaf.serve.catalog import Catalog
from clickleaf.serve.event_files import EventFile, NoRoomError
from clickleaf.serve.events import encode_lines, impression_lines
from clickleaf.serve.messages import Click, Conversion, Impression, Predict, Predictions, Rank, Ranking, Shown
from clickleaf.serve.ranking import Ranker
from clickleaf.serve.status import ServerStatus

log = logging.getLogger("clickleaf")
_RETRY_SECONDS = 5.0
_TOWER_SECONDS = 600.0  # the first stage only shortlists, so it can be older than the model


class _Version(msgspec.Struct):
    """All that is needed of the status ten times a second."""

    version: str


class Worker:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.settings = msgspec.json.decode((folder / "settings").read_bytes(), type=ServerSettings)
        self._catalog = Catalog(self.settings.catalog) if self.settings.catalog else None
        files = (EventFile(sink.folder, sink.room) for sink in self.settings.sinks())
        self._impressions, self._clicks = next(files, None), next(files, None)
        self.then = Worker(folder / CONVERSIONS) if self.settings.then else None
        self._towers_made, self._traffic = 0.0, instruments.TrafficSampler()
        self.ranker = self._load(self.status().version, None)
        self._shadow = Ranker(*file.map_in(folder / "shadow", ClickModel)) if self.settings.shadow else None
        threading.Thread(target=self._follow_status, daemon=True).start()

    def status(self) -> ServerStatus:
        """With the troubles of the model of conversions too."""
        status = msgspec.json.decode((self.folder / "status").read_bytes(), type=ServerStatus)
        if self.then:
            second = self.then.status()
            status.problem = status.problem or (second.problem and f"Of conversions: {second.problem}")
            status.refused = status.refused or second.refused
        return status

    def _load(self, version: str, before: Ranker | None) -> Ranker:
        """Warm before it takes a request."""
        model: ClickModel = file.map_in(self.folder / version, ClickModel)[0]
        fresh = (
            before
            and before.model.schema.columns == model.schema.columns
            and time.time() < self._towers_made + _TOWER_SECONDS
        )
        first_stage = before.first_stage if before and fresh else None
        ranker = Ranker(
            model, version, self._catalog, self.settings.shortlist, first_stage, self.settings.follows_clicks
        )
        self._towers_made = self._towers_made if fresh else time.time()
        blank = dict.fromkeys(model.schema.required_features)
        for count in (1, 40):
            ranker.rank(Rank(candidates=[blank | {ITEM: n, "warm-up": 1} for n in range(count)]), self.settings.explore)
        json_rows.warm_up()
        tensors.warm_up()
        if self._catalog and not self.settings.follows_clicks:
            ranker.rank(Rank(context=blank), self.settings.explore)
        return ranker

    def _follow_status(self) -> None:
        while True:
            time.sleep(0.1)
            try:
                if (
                    version := msgspec.json.decode((self.folder / "status").read_bytes(), type=_Version).version
                ) != self.ranker.version:
                    self.ranker = self._load(version, self.ranker)
                self._follow_tables()
            except (InputError, OSError) as error:  # a still newer version has replaced it
                log.info("model not loaded", extra={"fields": {"error": str(error)}})
            except Exception:
                log.exception("model not loaded")
                time.sleep(_RETRY_SECONDS)

    def _follow_tables(self) -> None:
        """Requests keep the model that they began with, so a changed side table comes with a new copy of it."""
        schema = self.ranker.model.schema
        try:
            if schema.config.lookup and side_tables(schema.config) != schema.tables:
                self.ranker = self._load(self.ranker.version, None)
        except (InputError, OSError) as error:
            log.error("side table not loaded", extra={"fields": {"error": str(error)}})
            time.sleep(_RETRY_SECONDS)

    async def predict(self, request: Predict) -> Predictions:
        ranker = self.ranker
        p = ranker.predict(request.rows, self._traffic.see)
        self._compare_with_shadow(request.rows, p)
        then = self.then.ranker if self.then else None
        p_conversion = then.predict(request.rows).tolist() if then else None
        return Predictions(ranker.version, p.tolist(), p_conversion, (then or ranker).values(request.rows))

    def infer(self, inputs: dict[str, tensors.Tensor]) -> tuple[str, dict[str, F64]]:
        """The model's version, and each output."""
        rankers, rows = self.rankers(), tensors.row_count(inputs)
        figures = dict.fromkeys(self.outputs(), np.empty(0))
        for name, ranker in zip(("p", "p_conversion"), rankers if rows else (), strict=False):
            batch = tensors.batch_of_tensors(ranker.model.schema, inputs, rows, ranker.now())
            deadlines.check()
            figures[name] = ranker.model.probabilities(batch)
            if ranker is rankers[0]:
                self._traffic.see(ranker.model, batch, figures[name])
            if ranker is rankers[-1] and ranker.model.values:
                figures["value"] = ranker.model.values(batch)
        return rankers[0].version, figures

    def rankers(self) -> list[Ranker]:
        return [self.ranker, self.then.ranker] if self.then else [self.ranker]

    def outputs(self) -> list[str]:
        return ["p", *["p_conversion"] * bool(self.then), *["value"] * bool(self.rankers()[-1].model.values)]

    @property
    def name(self) -> str:
        return self.settings.name or Path(name_of(self.settings.model)).stem

    async def rank(self, request: Rank) -> Ranking:
        ranker, request_id = self.ranker, uuid.uuid4().hex if request.request_id is None else request.request_id
        then = self.then.ranker if self.then else None
        ranked = ranker.rank(request, self.settings.explore if request.explore is None else request.explore, then)
        deadlines.check()
        if ranked:
            self._traffic.see(ranker.model, ranked.batch, ranked.p)
        if ranked and (self._impressions or self._shadow):
            rows = [ranked.features(row) for row in ranked.order.tolist()]
            shadow = self._compare_with_shadow(rows, np.array([item.p for item in ranked.items]))
            if self._impressions:
                try:
                    self._impressions.write(impression_lines(ranker, request_id, request.shown, ranked, rows, shadow))
                except NoRoomError:  # a broker's long outage costs some learning, and no ad
                    instruments.EVENTS_DROPPED.inc(len(rows))
        if ranked and ranked.then and then and self.then and self.then._impressions:
            rows = [ranked.then.features(row) for row in ranked.order.tolist()]
            self.then._impressions.write(impression_lines(then, request_id, False, ranked.then, rows, None))
        return Ranking(request_id, ranker.version, ranked.items if ranked else [])

    def _compare_with_shadow(self, rows: list[dict[str, Any]], p: np.ndarray) -> list[float] | None:
        """The shadow's trouble is never the caller's."""
        if not self._shadow or not rows:
            return None
        try:
            other = self._shadow.predict(rows)
        except InputError:
            instruments.SHADOW_FAILURES.inc()
            return None
        instruments.SHADOW_DIFFERENCE.observe(float(np.abs(other - p).mean()))
        return list(other.tolist())

    async def impression(self, request: Impression) -> None:
        listed = [item if isinstance(item, Shown) else Shown(item, slot) for slot, item in enumerate(request.items, 1)]
        slots, now = {item.item_id: item.position for item in reversed(listed)}, time.time()
        self._record(
            [{REQUEST: request.request_id, ITEM: item, TIME: now, SHOWN_AT: slot} for item, slot in slots.items()]
        )

    async def click(self, request: Click) -> None:
        self._record([event := _event(request)])
        if self.then and self.settings.learn:
            self.then._record([event | {SHOWN_AT: 1}])

    async def conversion(self, request: Conversion) -> None:
        if not self.then or not self.settings.learn:
            raise NotLoggingError("This server learns no conversions. Start it with --then MODEL and --learn.")
        self.then._record([_event(request) | {VALUE: request.value}])

    def _record(self, events: list[dict[str, Any]]) -> None:
        if not self._clicks:
            raise NotLoggingError(
                "This server keeps no events. Start it with --learn, or with --impressions and --clicks."
            )
        self._clicks.write(encode_lines(events))


def _event(request: Click) -> dict[str, Any]:
    return {REQUEST: request.request_id, ITEM: request.item_id, TIME: time.time()}


class NotLoggingError(Exception):
    pass
