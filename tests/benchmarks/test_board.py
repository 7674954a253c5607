"""The two instruments: a board that measures itself, and the proxy that counts bytes."""

import socket
import time

from benchmarks import board
from benchmarks.proxy import Line, proxy
from protocol.transport.broker import Node


def test_a_board_is_measured_and_its_folder_stays_as_it_was(fleet, monkeypatch):
    def once(work):
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    monkeypatch.setattr(board, "seconds_of", once)
    monkeypatch.setattr(board, "_TURNS", 1)
    monkeypatch.setattr(board, "MOST_IN_MEMORY", 600)
    device = fleet.devices["d0"]
    before = device.state, device.rows.total()

    costs = board.measure(device.folder)

    assert costs.keys() == board.FLOORS.keys()
    assert costs[board.MEMORY].found > costs[board.MEMORY].floor > 20
    assert (device.state, device.rows.total()) == before


def test_the_proxy_counts_each_direction_and_holds_bytes_back():
    line = Line(round_trip=0.1, up=80_000)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        proxy(f"mqtt://127.0.0.1:{server.getsockname()[1]}", line) as url,
        socket.create_connection(Node.parse(url).address) as near,
        server.accept()[0] as far,
    ):
        started = time.monotonic()
        near.sendall(bytes(1000))
        far.sendall(far.recv(1000, socket.MSG_WAITALL)[:7])
        near.recv(7, socket.MSG_WAITALL)

        assert time.monotonic() - started >= 0.1 + 1000 * 8 / 80_000
        assert line.between(started, time.monotonic()) == (7, 1000)
