"""Dropping clients that stall. Uvicorn itself waits for ever, unless a connection is idle between requests."""

import asyncio
import time
from typing import cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from clickleaf.serve.deadlines import ARRIVED

STALLED_SECONDS, DRAINING_SECONDS = 20.0, 3.0


class Connection(HttpToolsProtocol):
    """It must bring a whole request within a limit of opening, and of its last one."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._requested_at = self.loop.time()
        self._check = self.loop.call_later(STALLED_SECONDS, self._drop_if_stalled)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        cast(dict[str, float], self.scope)[ARRIVED] = time.monotonic()

    def on_message_complete(self) -> None:
        self._requested_at = self.loop.time()
        super().on_message_complete()

    def _drop_if_stalled(self) -> None:
        if (left := self._requested_at + STALLED_SECONDS - self.loop.time()) > 0:
            self._check = self.loop.call_later(left, self._drop_if_stalled)
        else:
            self.transport.abort()

    def shutdown(self) -> None:
        super().shutdown()
        self.loop.call_later(DRAINING_SECONDS, self.transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._check.cancel()
        super().connection_lost(exc)
