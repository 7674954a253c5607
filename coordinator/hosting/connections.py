"""Uvicorn would wait for a request's head for ever, and let silent clients use up its sockets."""

import asyncio
import fcntl
import sys
import termios
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_CONNECTIONS = 512
PATIENCE = 10.0


class ImpatientLoop(asyncio.SelectorEventLoop):
    """Uvicorn has no setting for how long a TLS handshake may take."""

    async def create_server(self, *arguments: Any, **options: Any) -> asyncio.Server:
        if options.get("ssl"):
            options["ssl_handshake_timeout"] = PATIENCE
        return await super().create_server(*arguments, **options)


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

    def timeout_keep_alive_handler(self) -> None:
        """Once it is closed, a TLS connection has only a little time left to send the rest."""
        if not self._unsent():
            super().timeout_keep_alive_handler()

    def _check(self, earlier_call: object, earlier_unsent: int) -> None:
        """Drop a client that has neither made a call nor read any of an answer since last time."""
        unsent = self._unsent()
        is_served = self.cycle is not None and not self.cycle.response_complete and not unsent
        if not is_served and self.cycle is earlier_call and unsent == earlier_unsent:
            return self.transport.abort()
        self._watch = self.loop.call_later(PATIENCE, self._check, self.cycle, unsent)

    def _unsent(self) -> int:
        """In every buffer on the way: asyncio's for TLS, its one for TCP, and the kernel's."""
        beneath = getattr(getattr(self.transport, "_ssl_protocol", None), "_transport", None)
        unsent = sum(each.get_write_buffer_size() for each in (self.transport, beneath) if each)
        with suppress(OSError, ValueError, TypeError):  # it has just been closed
            queued = fcntl.ioctl(
                self.transport.get_extra_info("socket"), termios.TIOCOUTQ, bytes(4)
            )
            unsent += int.from_bytes(queued, sys.byteorder)
        return int(unsent)
