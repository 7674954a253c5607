"""The web server's process. It lives for as long as the service writes to its standard input."""

import logging
import os
import signal
import socket
import ssl
import sys
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from coordinator.operations.refusals import Refused
from coordinator.server.console.dispatch import console_routes, failure
from coordinator.server.hosting import BEAT_SECONDS, Launch, Listener
from coordinator.server.limits import TimedProtocol
from coordinator.server.rest import api_routes, monitoring_routes, problem
from coordinator.server.state import AppState
from coordinator.status.monitoring import Troubles
from edge_sdk.common.cli import logs
from protocol.errors import InvalidInput, RescindError

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_NICENESS = 10  # where processors are short, the service goes first
_SILENCE_SECONDS = 60 * BEAT_SECONDS
_GRACE_SECONDS = 3


def application(state: AppState, troubles: Troubles, service_pid: int) -> Starlette:
    async def refuse(request: Request, error: Exception) -> Response:
        is_a_program = request.url.path.startswith(("/api/", "/health", "/metrics"))
        return (problem if is_a_program else failure)(_explained(error))

    app = Starlette(
        routes=[
            *api_routes(state),
            *monitoring_routes(state, troubles, service_pid),
            *console_routes(state),
        ],
        exception_handlers=dict.fromkeys((RescindError, HTTPException, Exception), refuse),
    )
    app.router.redirect_slashes = False  # behind a proxy, that would lead to http://
    return app


def _explained(error: Exception) -> RescindError:
    if isinstance(error, RescindError):
        return error
    if isinstance(error, HTTPException):
        status = HTTPStatus(error.status_code)
        is_lost = status == HTTPStatus.NOT_FOUND
        return Refused(status, "this address was not found" if is_lost else error.detail.lower())
    return Refused(HTTPStatus.INTERNAL_SERVER_ERROR, "the server failed; its log says why")


class _Service:
    """As it last reported."""

    def __init__(self) -> None:
        self._troubles, self._heard = list[str](), time.monotonic()

    def hear(self, line: bytes) -> None:
        self._troubles, self._heard = msgspec.json.decode(line, type=list[str]), time.monotonic()

    def troubles(self) -> list[str]:
        is_silent = time.monotonic() > self._heard + _SILENCE_SECONDS
        return ["it has stalled"] if is_silent else self._troubles


class _Certificate:
    """Whatever renews its files need not restart anything."""

    def __init__(self, listener: Listener) -> None:
        self._listener, self._seen = listener, list[int]()

    def renew(self, context: ssl.SSLContext) -> None:
        files = filter(None, (self._listener.certificate, self._listener.key))
        with suppress(OSError, InvalidInput):  # one file may be new, and the other not yet
            if (changed := [Path(file).stat().st_mtime_ns for file in files]) != self._seen:
                self._listener.load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
                self._listener.load_certificate(context)
                self._seen = changed


def main() -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    with suppress(PermissionError):
        os.nice(_NICENESS)
    logging.getLogger("rescind").setLevel(launch.log_level)
    logs.start(launch.log_format)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # or a stranger could fill the log
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    service = _Service()
    server = uvicorn.Server(_configured(launch, service))
    threading.Thread(target=_follow, args=(launch, service, server), daemon=True).start()
    server.run([socket.socket(fileno=launch.socket)])
    os._exit(0)  # a thread may be waiting for a service that is gone


def _configured(launch: Launch, service: _Service) -> uvicorn.Config:
    listener = launch.listener
    state = AppState(Path(os.fsdecode(launch.folder)), launch.compute, listener.behind_proxy)
    config = uvicorn.Config(
        application(state, service.troubles, os.getppid()),
        http=TimedProtocol,
        loop="coordinator.server.limits:TimedLoop",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        headers=list(HEADERS.items()),
        ssl_certfile=listener.certificate,
        ssl_keyfile=listener.key,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    config.load()
    return config


def _follow(launch: Launch, service: _Service, server: uvicorn.Server) -> None:
    certificate = _Certificate(launch.listener)
    with suppress(OSError):
        for line in sys.stdin.buffer:
            service.hear(line)
            if server.config.ssl:
                certificate.renew(server.config.ssl)
    server.should_exit = True
    time.sleep(_GRACE_SECONDS + 1)
    os.kill(os.getpid(), signal.SIGKILL)
