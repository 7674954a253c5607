"""A TCP proxy on 127.0.0.1 that delays a link, cuts it, and counts its bytes."""

import queue
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from protocol.broker import Node


class Line:
    """What lies between the devices and the broker. It may be changed while in use."""

    def __init__(self, round_trip: float = 0.0) -> None:
        self.round_trip = round_trip
        self.bytes = 0  # of both directions, MQTT's own headers and acknowledgements included
        self.is_cut = False
        self.ends: set[socket.socket] = set()
        self._lock = threading.Lock()

    def count(self, data: bytes) -> None:
        with self._lock:
            self.bytes += len(data)

    def cut(self) -> None:
        self.is_cut = True
        for end in self.ends.copy():
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy(broker: str, line: Line) -> Iterator[str]:
    """The address at which `broker` is reached over `line`."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            if line.is_cut:
                return
            with suppress(OSError), socket.create_connection(Node.parse(broker).address) as far:
                for end in (ends := (self.request, far)):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                line.ends.update(ends)
                for writer in [_carry(*ends, line), _carry(far, self.request, line)]:
                    writer.join()
                line.ends.difference_update(ends)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"mqtt://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _carry(source: socket.socket, sink: socket.socket, line: Line) -> threading.Thread:
    """Reading goes on while earlier bytes wait, so the delay does not limit the bandwidth."""
    on_the_way: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def read() -> None:
        with suppress(OSError):
            while data := source.recv(2**16):
                line.count(data)
                on_the_way.put((time.monotonic() + line.round_trip / 2, data))
        on_the_way.put(None)

    def write() -> None:
        with suppress(OSError):
            for due, data in iter(on_the_way.get, None):
                time.sleep(max(0.0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    reader, writer = (threading.Thread(target=work, daemon=True) for work in (read, write))
    reader.start()
    writer.start()
    return writer
