"""A mock of AWS IoT Core's MQTT 3.1.1 broker, with the limits that it documents for a connection.

Publishes over the rate are discarded without a word, on their way in and on their way out. Bytes
over the throughput are delayed. Too long a payload or topic, or QoS 2, ends the connection.
"""

import asyncio
import threading
import time
from collections import Counter, deque
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

CONNECT, CONNACK, PUBLISH, PUBACK, SUBSCRIBE, SUBACK = 1, 2, 3, 4, 8, 9
PINGREQ, PINGRESP = 12, 13
LARGEST_PAYLOAD, MOST_LEVELS, LONGEST_TOPIC, MOST_UNACKNOWLEDGED = 128 * 1024, 8, 256, 100


@dataclass
class Broker:
    rate: int = 100
    throughput: float = 512 * 1024
    one_budget: bool = False  # the stricter reading: both directions count against one rate
    hangs_up: bool = False  # on a client that is over the rate, as other brokers do
    url: str = ""
    counts: Counter = field(default_factory=Counter)
    clients: dict = field(default_factory=dict)
    listeners: dict = field(default_factory=dict)  # by topic filter
    connected_at: dict = field(default_factory=dict)


class Meter:
    """Of one direction of one connection."""

    def __init__(self, broker, recent):
        self._broker, self._recent, self._free_at = broker, recent, 0.0

    def admits(self):
        now = time.monotonic()
        while self._recent and self._recent[0] <= now - 1:
            self._recent.popleft()
        if admitted := len(self._recent) < self._broker.rate:
            self._recent.append(now)
        return admitted

    async def carry(self, size):
        now = time.monotonic()
        self._free_at = max(self._free_at, now) + size / self._broker.throughput
        if self._free_at > now + 0.01:
            await asyncio.sleep(self._free_at - now)


def packet(kind, body=b"", flags=0):
    header, size = bytearray([kind << 4 | flags]), len(body)
    while size > 127:
        size, digit = divmod(size, 128)
        header.append(digit | 128)
    return bytes([*header, size]) + body


def text(data):
    """The string that it begins with, and the rest."""
    end = 2 + int.from_bytes(data[:2], "big")
    return data[2:end].decode(), data[end:]


class Connection:
    def __init__(self, broker, reader, writer):
        self._broker, self._reader, self._writer = broker, reader, writer
        recent = deque()
        self._in = Meter(broker, recent)
        self._out = Meter(broker, recent if broker.one_budget else deque())
        self._mail, self._room = asyncio.Queue(), asyncio.Semaphore(MOST_UNACKNOWLEDGED)
        self._filters = set()

    async def serve(self):
        delivering = asyncio.create_task(self._deliver())
        try:
            with suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
                while self._handle(*await self._read()):
                    pass
        finally:
            delivering.cancel()
            for each in self._filters:
                self._broker.listeners[each].discard(self)
            self._writer.close()

    async def _read(self):
        (first,), size = await self._reader.readexactly(1), 0
        for shift in (0, 7, 14, 21):
            (digit,) = await self._reader.readexactly(1)
            size |= (digit & 127) << shift
            if digit < 128:
                break
        body = await self._reader.readexactly(size)
        await self._in.carry(size)
        return first >> 4, first & 15, body

    def _handle(self, kind, flags, body):
        """Whether the connection goes on."""
        if kind == CONNECT:
            return self._connect(text(body[10:])[0])
        if kind == PUBLISH:
            return self._publish(flags >> 1 & 3, body)
        if kind == SUBSCRIBE:
            self._filters.add(wanted := text(body[2:])[0])
            self._broker.listeners.setdefault(wanted, set()).add(self)
            self._writer.write(packet(SUBACK, body[:2] + b"\1"))
        elif kind == PUBACK:
            self._room.release()
        elif kind == PINGREQ:
            self._writer.write(packet(PINGRESP))
        return kind in (SUBSCRIBE, PUBACK, PINGREQ)

    def _connect(self, name):
        broker, now = self._broker, time.monotonic()
        if name in broker.connected_at and now - broker.connected_at[name] < 1:
            return False
        if earlier := broker.clients.get(name):
            earlier._writer.close()
        broker.clients[name], broker.connected_at[name] = self, now
        broker.counts["connections"] += 1
        self._writer.write(packet(CONNACK, bytes(2)))
        return True

    def _publish(self, qos, body):
        broker, (topic, rest) = self._broker, text(body)
        identifier, payload = rest[: 2 * qos], rest[2 * qos :]
        too_long = len(topic.encode()) > LONGEST_TOPIC or topic.count("/") >= MOST_LEVELS
        if qos > 1 or too_long or len(payload) > LARGEST_PAYLOAD:
            broker.counts["refused"] += 1
            return False
        if not self._in.admits():
            broker.counts["discarded inbound"] += 1
            return not broker.hangs_up
        if qos:
            self._writer.write(packet(PUBACK, identifier))
        for wanted in (topic, topic.rpartition("/")[0] + "/+"):
            for listener in broker.listeners.get(wanted, ()):
                if listener._out.admits():
                    listener._mail.put_nowait((body[: len(body) - len(rest)], payload))
                else:
                    broker.counts["discarded outbound"] += 1
        return True

    async def _deliver(self):
        identifier = 0
        while True:
            topic, payload = await self._mail.get()
            await self._room.acquire()
            await self._out.carry(len(payload))
            identifier = identifier % 0xFFFF + 1
            self._writer.write(packet(PUBLISH, topic + identifier.to_bytes(2, "big") + payload, 2))
            self._broker.counts["delivered"] += 1


@contextmanager
def metered_broker(tls=None, **limits):
    """On 127.0.0.1. Its limits may be changed while it runs."""
    broker, started, stopping = Broker(**limits), threading.Event(), threading.Event()

    async def serve():
        async def accept(reader, writer):
            if secured := writer.get_extra_info("ssl_object"):
                broker.counts[f"ALPN {secured.selected_alpn_protocol()}"] += 1
            await Connection(broker, reader, writer).serve()

        server = await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls, backlog=512)
        broker.url = f"mqtt{'s' * bool(tls)}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        started.set()
        await asyncio.to_thread(stopping.wait)
        server.close()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    started.wait()
    try:
        yield broker
    finally:
        stopping.set()
        thread.join()
