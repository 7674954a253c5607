"""Packets that wait to be handled. Topics take turns, so that no sender can stall the others."""

import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable

from protocol.transport.link import Connected

_MOST_BYTES = 2**28
_OVERHEAD = 1024  # what an empty packet on a new topic costs to keep


class FairQueue:
    """Each topic may send `allowance` packets in a second, and have as many waiting."""

    def __init__(self, allowance: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.turned_away = 0
        self._allowance, self._clock = allowance, clock
        self._arrival = threading.Condition()
        self._waiting: OrderedDict[str, deque[bytes]] = OrderedDict()
        self._sent, self._second = Counter[str](), 0
        self._bytes, self._connected = 0, False

    def announce_connection(self) -> None:
        with self._arrival:
            self._connected = True
            self._arrival.notify()

    def put(self, topic: str, packet: bytes) -> None:
        with self._arrival:
            if (second := int(self._clock())) != self._second:
                self._sent, self._second = Counter(), second
            load = max(self._sent[topic], len(self._waiting.get(topic, ())))
            if load >= self._allowance or self._bytes > _MOST_BYTES:
                self.turned_away += 1
                return
            self._sent[topic] += 1
            self._bytes += len(packet) + _OVERHEAD
            self._waiting.setdefault(topic, deque()).append(packet)
            self._arrival.notify()

    def take(self, timeout: float) -> bytes | Connected | None:
        with self._arrival:
            if not self._arrival.wait_for(lambda: self._connected or self._waiting, timeout):
                return None
            if self._connected:
                self._connected = False
                return Connected()
            topic, packets = self._waiting.popitem(last=False)
            packet = packets.popleft()
            if packets:
                self._waiting[topic] = packets
            self._bytes -= len(packet) + _OVERHEAD
            return packet
