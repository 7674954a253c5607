"""A TCP proxy on 127.0.0.1 that gives a link a round-trip time, and counts its bytes."""

import queue
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from protocol.mqtt import broker_address


class Meter:
    """Of both directions, MQTT's own headers and acknowledgements included."""

    def __init__(self) -> None:
        self.bytes, self._lock = 0, threading.Lock()

    def add(self, data: bytes) -> None:
        with self._lock:
            self.bytes += len(data)


@contextmanager
def delaying_proxy(broker: str, round_trip: float, meter: Meter | None = None) -> Iterator[str]:
    """The address at which `broker` is `round_trip` seconds away."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(broker_address(broker)) as upstream:
                for end in (self.request, upstream):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                writers = [
                    _delay(self.request, upstream, round_trip / 2, meter),
                    _delay(upstream, self.request, round_trip / 2, meter),
                ]
                for writer in writers:
                    writer.join()

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"mqtt://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _delay(
    source: socket.socket, sink: socket.socket, seconds: float, meter: Meter | None
) -> threading.Thread:
    """Reading goes on while earlier bytes wait, so the delay does not limit the bandwidth."""
    line: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def read() -> None:
        with suppress(OSError):
            while data := source.recv(2**16):
                if meter:
                    meter.add(data)
                line.put((time.monotonic() + seconds, data))
        line.put(None)

    def write() -> None:
        with suppress(OSError):
            for due, data in iter(line.get, None):
                time.sleep(max(0.0, due - time.monotonic()))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    reader, writer = (threading.Thread(target=work, daemon=True) for work in (read, write))
    reader.start()
    writer.start()
    return writer
