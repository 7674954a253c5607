"""How much a client may send, for how long, and how much work may be under way."""

import asyncio
import fcntl
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

import anyio
from starlette.requests import Request
from starlette.types import Message
from uvicorn.protocols.http.h11_impl import H11Protocol

from coordinator.operations.refusals import Refused

T = TypeVar("T")

MOST_BODY_BYTES = 2**20  # without an upload
_LEAST_BYTES_A_SECOND = 2**14
_GRACE_SECONDS = 10.0
_MOST_WAITING = 64
MOST_CONNECTIONS = 512
TIMEOUT_SECONDS = 10.0


def bounded(request: Request, most_bytes: int) -> Request:
    """The same request, with a body that may be neither larger nor endlessly slow."""
    too_large = Refused(
        HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"this takes at most {most_bytes:,} bytes; send less"
    )
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    size, started = 0, time.monotonic()

    async def receive() -> Message:
        nonlocal size
        allowed = _GRACE_SECONDS + size / _LEAST_BYTES_A_SECOND
        with anyio.move_on_after(started + allowed - time.monotonic()):
            message = await request.receive()
            if (size := size + len(message.get("body", b""))) > most_bytes:
                raise too_large
            if message["type"] == "http.request":
                return message
        raise Refused(HTTPStatus.REQUEST_TIMEOUT, "the body came too slowly; send it again")

    return Request(request.scope, receive)


class WorkerPool:
    """Threads for one kind of work, so that a crowd of one kind keeps no other waiting."""

    def __init__(self, threads: int) -> None:
        self._limiter = anyio.CapacityLimiter(threads)

    async def run(self, work: Callable[[], T]) -> T:
        if self._limiter.statistics().tasks_waiting >= _MOST_WAITING:
            raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, "too much is waiting; try again soon", 1)
        return await anyio.to_thread.run_sync(work, limiter=self._limiter)


class TimedLoop(asyncio.SelectorEventLoop):
    """Uvicorn has no setting for how long a TLS handshake may take."""

    async def create_server(self, *arguments: Any, **options: Any) -> asyncio.Server:
        if options.get("ssl"):
            options["ssl_handshake_timeout"] = TIMEOUT_SECONDS
        return await super().create_server(*arguments, **options)


class TimedProtocol(H11Protocol):
    """Uvicorn would wait for a request's head for ever, and let silent clients use its sockets."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > MOST_CONNECTIONS:
            return transport.abort()
        self._watch = self.loop.call_later(TIMEOUT_SECONDS, self._check, None, 0)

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
        self._watch = self.loop.call_later(TIMEOUT_SECONDS, self._check, self.cycle, unsent)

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
