"""The service's side: start the web server's process, feed it, and start it again if it dies.

A thread would share the interpreter's lock with the service, and so let any client slow a round.
"""

import logging
import os
import socket
import ssl
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from coordinator.status.monitoring import Troubles
from protocol.errors import InvalidInput, Unavailable
from protocol.transport.broker import is_loopback

BEAT_SECONDS = 1.0
_TIMEOUT_SECONDS = 10.0
# Ctrl-C is the service's to act on. The working folder, for a user's own model, is searched last.
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path.append("")
sys.path.remove("")
from coordinator.server.process import main
main()
"""

log = logging.getLogger("rescind.http")


class Listener(Struct, frozen=True):
    """Where the API and the console listen."""

    host: str
    port: int  # 0 for any that is free
    certificate: str | None = None
    key: str | None = None
    behind_proxy: bool = False

    @classmethod
    def of(
        cls, address: str, certificate: Path | None, key: Path | None, behind_proxy: bool
    ) -> "Listener":
        host, port = _parsed(address)
        if key and not certificate:
            raise InvalidInput("--tls-key goes with --tls-cert")
        if not (is_loopback(host) or certificate or behind_proxy):
            raise InvalidInput(
                f"tokens would travel to {address} in the clear; give --tls-cert and --tls-key, "
                "or --behind-proxy if a proxy adds TLS"
            )
        files = (str(file) if file else None for file in (certificate, key))
        listener = cls(host, port, next(files), next(files), behind_proxy)
        listener.load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        return listener

    def load_certificate(self, context: ssl.SSLContext) -> None:
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InvalidInput(
                f"cannot use {self.certificate} for TLS: {error.strerror}; "
                "give a certificate and its key as PEM files, without a password"
            ) from error

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            raise Unavailable(f"cannot serve HTTP: {error.strerror}; choose another") from error

    def url(self, bound: socket.socket) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate else 'http'}://{host}:{bound.getsockname()[1]}"


def _parsed(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address:
            return parts.hostname.encode("idna").decode(), parts.port
    raise InvalidInput(f"{address!r} is not HOST:PORT; write it as 127.0.0.1:8470")


class Launch(Struct, frozen=True):
    """The first line on the server's standard input. Each later one has the service's troubles."""

    folder: bytes
    listener: Listener
    socket: int
    compute: str
    log_format: str
    log_level: int


@contextmanager
def hosting(
    folder: Path, listener: Listener, troubles: Troubles, compute: str, log_format: str = "text"
) -> Iterator[str]:
    """For a fleet that this process serves. The block gets the console's address."""
    with listener.bind() as bound:
        level, stop = log.getEffectiveLevel(), threading.Event()
        launch = Launch(os.fsencode(folder), listener, bound.fileno(), compute, log_format, level)
        keeper = threading.Thread(target=_keep, args=(launch, troubles, stop))
        keeper.start()
        try:
            yield listener.url(bound)
        finally:
            stop.set()
            keeper.join()


def _keep(launch: Launch, troubles: Troubles, stop: threading.Event) -> None:
    """The pipe closes however this process ends, and the server ends with it."""
    while not stop.is_set():
        ours, theirs = socket.socketpair()
        with theirs:
            server = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM], stdin=theirs.fileno(), pass_fds=[launch.socket]
            )
        with ours, suppress(OSError):
            ours.settimeout(_TIMEOUT_SECONDS)
            ours.sendall(msgspec.json.encode(launch) + b"\n")
            while server.poll() is None and not stop.is_set():
                ours.sendall(msgspec.json.encode(troubles()) + b"\n")
                stop.wait(BEAT_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            server.wait(_TIMEOUT_SECONDS)
        server.kill()
        status = server.wait()
        if not stop.wait(BEAT_SECONDS):
            log.error("the web server ended with status %d, and starts again", status)
