"""The service's side: start the web server's process, feed it, and start it again if it dies.

A thread would share the interpreter's lock with the service, and so let any client slow a round.
"""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
from msgspec import Struct

from coordinator.api import Coordinator
from coordinator.hosting.listener import Listener
from coordinator.service.monitoring import Troubles
from coordinator.service.startup import Serving
from protocol.errors import WrongState

BEAT_SECONDS = 1.0
_PATIENCE = 10.0
# Ctrl-C is the service's to act on. The working folder, for a user's own model, is searched last.
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path.append("")
sys.path.remove("")
from coordinator.hosting.server import main
main()
"""

log = logging.getLogger("rescind.http")


class Orders(Struct, frozen=True):
    """The first line on the server's standard input. Each later one has the service's troubles."""

    folder: bytes
    listener: Listener
    socket: int
    compute: str
    log_format: str
    log_level: int


class Host(Coordinator):
    @contextmanager
    def hosting(self, listener: Listener, log_format: str = "text") -> Iterator[str]:
        """While it serves. The block gets the console's address."""
        if not isinstance(service := self._waiter.service, Serving):
            raise WrongState("the console needs a coordinator that serves; start it first")
        with listener.bind() as bound:
            folder, level = os.fsencode(self._store.folder), log.getEffectiveLevel()
            orders = Orders(
                folder, listener, bound.fileno(), self._settings.compute, log_format, level
            )
            stop = threading.Event()
            keeper = threading.Thread(target=_keep, args=(orders, service.troubles, stop))
            keeper.start()
            try:
                yield listener.url(bound)
            finally:
                stop.set()
                keeper.join()


def _keep(orders: Orders, troubles: Troubles, stop: threading.Event) -> None:
    """The pipe closes however this process ends, and the server ends with it."""
    while not stop.is_set():
        ours, theirs = socket.socketpair()
        with theirs:
            server = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM],
                stdin=theirs.fileno(),
                pass_fds=[orders.socket],
            )
        with ours, suppress(OSError):
            ours.settimeout(_PATIENCE)
            ours.sendall(msgspec.json.encode(orders) + b"\n")
            while server.poll() is None and not stop.is_set():
                ours.sendall(msgspec.json.encode(troubles()) + b"\n")
                stop.wait(BEAT_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            server.wait(_PATIENCE)
        server.kill()
        status = server.wait()
        if not stop.wait(BEAT_SECONDS):
            log.error("the web server ended with status %d, and starts again", status)
