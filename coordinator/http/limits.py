"""How much a client may send, for how long, and how much work may be under way."""

import time
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import anyio
from starlette.requests import Request
from starlette.types import Message

from coordinator.http.refusals import Refused

T = TypeVar("T")

MOST_BODY_BYTES = 2**20  # without an upload
_LEAST_BYTES_A_SECOND = 2**14
_GRACE_SECONDS = 10.0
_MOST_WAITING = 64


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


class Lane:
    """Threads for one kind of work, so that a crowd of one kind keeps no other waiting."""

    def __init__(self, threads: int) -> None:
        self._limiter = anyio.CapacityLimiter(threads)

    async def run(self, work: Callable[[], T]) -> T:
        if self._limiter.statistics().tasks_waiting >= _MOST_WAITING:
            raise Refused(HTTPStatus.SERVICE_UNAVAILABLE, "too much is waiting; try again soon", 1)
        return await anyio.to_thread.run_sync(work, limiter=self._limiter)
