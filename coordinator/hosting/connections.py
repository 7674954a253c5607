"""Uvicorn would wait for a request's head for ever, and let silent clients use up its sockets."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 512
PATIENCE = 10.0


class Impatient(H11Protocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > MOST_CONNECTIONS:
            return transport.abort()
        self._watch = self.loop.call_later(PATIENCE, self._check, None, 0)

    def connection_lost(self, exc: Exception | None) -> None:
        if watch := getattr(self, "_watch", None):
            watch.cancel()
        super().connection_lost(exc)

    def _check(self, earlier_call: object, earlier_unsent: int) -> None:
        """Drop a client that has neither made a call nor read any of an answer since last time."""
        unsent = self.transport.get_write_buffer_size()
        is_served = self.cycle is not None and not self.cycle.response_complete and not unsent
        if not is_served and self.cycle is earlier_call and unsent == earlier_unsent:
            return self.transport.abort()
        self._watch = self.loop.call_later(PATIENCE, self._check, self.cycle, unsent)
