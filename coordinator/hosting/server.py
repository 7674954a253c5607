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
from pathlib import Path

import msgspec
import uvicorn

from coordinator.hosting.app import HEADERS, application
from coordinator.hosting.connections import Impatient
from coordinator.hosting.host import BEAT_SECONDS, Orders
from coordinator.hosting.listener import Listener
from coordinator.http.office import Office
from edge_sdk.common.cli import logs
from protocol.errors import InvalidInput

_NICENESS = 10  # where processors are short, the service goes first
_SILENCE_SECONDS = 60 * BEAT_SECONDS
_GRACE_SECONDS = 3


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
    orders = msgspec.json.decode(sys.stdin.buffer.readline(), type=Orders)
    with suppress(PermissionError):
        os.nice(_NICENESS)
    logging.getLogger("rescind").setLevel(orders.log_level)
    logs.start(orders.log_format)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)  # or a stranger could fill the log
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    service = _Service()
    server = uvicorn.Server(_configured(orders, service))
    threading.Thread(target=_follow, args=(orders, service, server), daemon=True).start()
    server.run([socket.socket(fileno=orders.socket)])
    os._exit(0)  # a thread may be waiting for a service that is gone


def _configured(orders: Orders, service: _Service) -> uvicorn.Config:
    listener = orders.listener
    office = Office(Path(os.fsdecode(orders.folder)), orders.compute, listener.behind_proxy)
    config = uvicorn.Config(
        application(office, service.troubles, os.getppid()),
        http=Impatient,
        loop="coordinator.hosting.connections:ImpatientLoop",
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


def _follow(orders: Orders, service: _Service, server: uvicorn.Server) -> None:
    certificate = _Certificate(orders.listener)
    with suppress(OSError):
        for line in sys.stdin.buffer:
            service.hear(line)
            if server.config.ssl:
                certificate.renew(server.config.ssl)
    server.should_exit = True
    time.sleep(_GRACE_SECONDS + 1)
    os.kill(os.getpid(), signal.SIGKILL)
