"""A TCP proxy on 127.0.0.1 that delays and throttles a link, cuts it, and counts its bytes."""

import math
import queue
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from protocol.transport.broker import Node


class Line:
    """What lies between the devices and the broker. It may be changed while in use."""

    def __init__(
        self, round_trip: float = 0.0, down: float = math.inf, up: float = math.inf
    ) -> None:
        """In seconds, and bits a second."""
        self.round_trip, self.rates = round_trip, (down, up)
        self.log: list[tuple[float, bool, int]] = []  # when, whether upwards, and how many bytes
        self.is_cut = False
        self.ends: set[socket.socket] = set()

    @property
    def bytes(self) -> int:
        """Of both directions: all that TCP carries, so TLS, headers and acknowledgements too."""
        return sum(self.between(0, math.inf))

    def between(self, start: float, end: float) -> tuple[int, int]:
        """The bytes down and up."""
        totals = [0, 0]
        for moment, upwards, size in self.log.copy():
            totals[upwards] += size * (start <= moment < end)
        return totals[0], totals[1]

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
                for writer in [_carry(*ends, line, True), _carry(far, self.request, line, False)]:
                    writer.join()
                line.ends.difference_update(ends)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{Node.parse(broker).scheme}://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def _carry(
    source: socket.socket, sink: socket.socket, line: Line, upwards: bool
) -> threading.Thread:
    """Reading goes on while earlier bytes wait, so the delay does not limit the bandwidth."""
    on_the_way: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def read() -> None:
        rate, sent = line.rates[upwards], 0.0
        with suppress(OSError):
            while data := source.recv(2**16 if rate > 1e6 else 2**12):
                line.log.append((now := time.monotonic(), upwards, len(data)))
                sent = max(sent, now) + 8 * len(data) / rate
                on_the_way.put((sent + line.round_trip / 2, data))
        on_the_way.put(None)

    def write() -> None:
        with suppress(OSError):
            for due, data in iter(on_the_way.get, None):
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    reader, writer = (threading.Thread(target=work, daemon=True) for work in (read, write))
    reader.start()
    writer.start()
    return writer
