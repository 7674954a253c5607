"""The link through an MQTT 3.1.1 broker, or through any node of a cluster."""

import itertools
import logging
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing

from protocol.errors import Unavailable
from protocol.transport.broker import Access, Node, nodes_of
from protocol.transport.fair_queue import FairQueue
from protocol.transport.link import GONE, KEEP_ALIVE, Connected, Outage
from protocol.transport.outages import DROPS, SILENCE, advice
from protocol.transport.pace import Pace
from protocol.transport.session import Session

__all__ = ["DEVICE_ALLOWANCE", "ECHO", "MqttLink", "Unreachable", "advice", "pauses"]

DEVICE_ALLOWANCE = 256  # packets that a device may send in a second, and have waiting
ECHO = b"echo"  # sent by a member to itself, to try the broker's ACL

_COORDINATOR_ALLOWANCE = 4096
_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_STEADY_SECONDS = 10.0

log = logging.getLogger("rescind.link")


def pauses(longest: float = _LONGEST_PAUSE) -> Iterator[float]:
    """Between connections. At random, or a fleet would return to its broker all at once."""
    pause = _FIRST_PAUSE
    while True:
        yield random.uniform(pause / 2, pause)
        pause = min(2 * pause, longest)


class Unreachable(Unavailable):
    def __init__(self, broker: str, outage: Outage) -> None:
        super().__init__(f"cannot use the broker at {broker}: {advice(outage)}")
        self.outage = outage


class MqttLink:
    """Reconnects by itself. With `patient`, even the first connection may fail.

    `access` is asked before each connection, so that a renewed certificate is used. When the
    connection ends, however it does, the topic `will` hears of that.
    """

    _longest_pause = _LONGEST_PAUSE

    def __init__(
        self,
        broker: str,
        client_id: str,
        inbox: str,
        access: Callable[[], Access] = Access,
        *,
        patient: bool = False,
        queue: FairQueue | None = None,
        will: str = "",
        keep_alive: Callable[[], int] = lambda: KEEP_ALIVE,
    ) -> None:
        self._will, self._keep_alive, self._kept_alive = will, keep_alive, 0
        self._outage: Outage | None = Outage("TCP", "it has not answered yet")
        self._stall: Outage | None = None  # of an earlier connection
        self.echoed = 0  # the size of the largest
        self._broker, self._client_id, self._inbox, self._access = broker, client_id, inbox, access
        allowance = DEVICE_ALLOWANCE if inbox.endswith("+") else _COORDINATOR_ALLOWANCE
        self._queue = queue or FairQueue(allowance)
        self._closed, self._tried = threading.Event(), threading.Event()
        self._session: Session | None = None
        self._paces: dict[Node, Pace] = {}
        # Mosquitto answers no one while connections keep coming, so a crowd must not give up early.
        self._timeout = 60.0 if patient else 15.0
        self._logs = patient  # an impatient link's first failure is raised instead
        nodes = nodes_of(broker)
        random.shuffle(nodes)
        self._thread = threading.Thread(target=self._stay_connected, args=[nodes], daemon=True)
        self._thread.start()
        if not patient:
            self._await_broker()

    @property
    def outage(self) -> Outage | None:
        """A broker that stalled is not back when it lets us in, but when it takes a packet."""
        session = self._session
        recovered = session is not None and session.unacknowledged.acknowledged > 0
        return self._outage or (None if recovered else self._stall)

    @property
    def turned_away(self) -> int:
        return self._queue.turned_away

    @property
    def is_sending(self) -> bool:
        return bool((session := self._session) and session.is_sending)

    def publish(self, topic: str, packet: bytes) -> None:
        """Lost while the link is down: what matters is sent again after `Connected`."""
        if (session := self._session) and not self._outage:
            session.publish(topic, packet)

    def receive(self, timeout: float) -> bytes | Connected | None:
        return self._queue.take(max(timeout, 0))

    def now(self) -> float:
        return time.monotonic()

    def follow_keep_alive(self) -> None:
        """Only a new connection can take another."""
        if (
            (session := self._session)
            and self._kept_alive != self._keep_alive()
            and not self.is_sending
        ):
            session.end(Outage("TCP", "it connects again, with a new keep-alive"))

    def close(self) -> None:
        if self._will and not self._closed.is_set() and not self.is_sending:
            self.publish(self._will, GONE)  # a broker drops the will of one who says goodbye
        self._closed.set()
        if session := self._session:
            session.end(Outage("TCP", "the link was closed"))
        self._thread.join(2)  # a name lookup cannot be interrupted

    def _await_broker(self) -> None:
        if self._tried.wait() and (outage := self._outage):
            self.close()
            raise Unreachable(self._broker, outage)

    def _stay_connected(self, nodes: list[Node]) -> None:
        coming = pauses(self._longest_pause)
        for attempt, node in enumerate(itertools.cycle(nodes), 1):
            if self._closed.is_set():
                return
            try:
                if self._hold(node) > _STEADY_SECONDS:
                    coming = pauses(self._longest_pause)
            except Exception as error:  # this thread is the only way back to the fleet
                self._note(Outage("TCP", str(error)))
            if attempt % len(nodes) == 0:
                self._tried.set()
                self._closed.wait(next(coming))

    def _hold(self, node: Node) -> float:
        """Connect, and return how long that lasted."""
        pace = self._paces.setdefault(node, Pace(node.rate))
        with closing(Session(node, self._client_id, self._inbox, self._deliver, pace)) as session:
            self._session, lasted = session, 0.0
            self._kept_alive = self._keep_alive()
            terms = self._access(), self._timeout, self._will, self._kept_alive
            if not self._closed.is_set() and session.open(*terms):
                self._note(None)
                self._tried.set()
                self._queue.announce_connection()
                started = self.now()
                session.watch()
                lasted = self.now() - started
            self._note(session.outage)
            self._learn_from(session, pace, lasted)
            return lasted

    def _learn_from(self, session: Session, pace: Pace, lasted: float) -> None:
        took_some = session.unacknowledged.acknowledged > 0
        if session.outage in (DROPS, SILENCE):
            self._stall = session.outage
        elif took_some:
            self._stall = None
        # Some brokers hang up on a fast sender. Its next connection then ends as soon as it talks.
        hung_up = bool(session.unacknowledged) and lasted < _STEADY_SECONDS
        overran = took_some and (session.outage == DROPS or hung_up) and not self._closed.is_set()
        if pace.review(overran=overran):
            log.warning("the broker lost packets; now keeping under %d a second", pace.limit)

    def _note(self, outage: Outage | None) -> None:
        before, self._outage = self._outage, outage
        self._logs |= not outage
        if outage != before and self._logs and not self._closed.is_set():
            log.info("the broker is %s", f"out of reach: {advice(outage)}" if outage else "reached")

    def _deliver(self, topic: str, packet: bytes) -> None:
        if packet.startswith(ECHO):
            self.echoed = max(self.echoed, len(packet))
        elif packet.startswith(GONE):  # by the topic, so that no device can speak of another
            self._queue.put(topic, GONE + topic.rpartition("/")[2].encode())
        else:
            self._queue.put(topic, packet)
