"""An in-memory broker with seeded faults and a virtual clock, for tests and simulations."""

import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from protocol.transport.link import Connected


@dataclass(frozen=True)
class Faults:
    """The chance of each mishap, per packet."""

    drop: float = 0.0
    repeat: float = 0.0
    reorder: float = 0.0


class MemoryBroker:
    """Single-threaded: whoever waits on a link lends its time to the other links' actors."""

    def __init__(self, faults: Faults | None = None, seed: int = 0) -> None:
        self.faults = faults or Faults()
        self.clock = 0.0
        self.bytes_carried = 0
        self._random = random.Random(seed)
        self._links: dict[str, MemoryLink] = {}
        self._with_mail: dict[MemoryLink, None] = {}
        self._acting = False

    def connect(self, inbox: str) -> "MemoryLink":
        link = self._links[inbox] = MemoryLink(self, inbox)
        self._post(link, Connected())
        return link

    def disconnect(self, link: "MemoryLink") -> None:
        link.actor = None
        if self._links.get(link.inbox) is link:
            del self._links[link.inbox]

    def publish(self, topic: str, packet: bytes) -> None:
        self.bytes_carried += len(packet)
        link = self._links.get(topic) or self._links.get(topic.rpartition("/")[0] + "/+")
        if link is None or self._random.random() < self.faults.drop:
            return
        for _ in range(1 + (self._random.random() < self.faults.repeat)):
            self._post(link, packet, overtaking=self._random.random() < self.faults.reorder)

    def wait(self, waiter: "MemoryLink", timeout: float) -> None:
        """Run other actors until the waiter has mail; if none comes, let `timeout` pass."""
        if self._acting:
            return
        self._acting = True
        try:
            while self._with_mail and not waiter.mail:
                link = next(iter(self._with_mail))
                del self._with_mail[link]
                while link.mail and link.actor and link is not waiter:
                    link.actor()
            if not waiter.mail and timeout > 0:
                self.clock += timeout
                for link in list(self._links.values()):
                    if link.actor and link is not waiter:
                        link.actor()
        finally:
            self._acting = False

    def _post(self, link: "MemoryLink", event: bytes | Connected, overtaking: bool = False) -> None:
        link.mail.insert(0 if overtaking else len(link.mail), event)
        self._with_mail[link] = None


class MemoryLink:
    outage, turned_away, is_sending = None, 0, False

    def __init__(self, broker: MemoryBroker, inbox: str) -> None:
        self.broker, self.inbox = broker, inbox
        self.mail: deque[bytes | Connected] = deque()
        self.actor: Callable[[], object] | None = None  # handles one event without waiting

    def publish(self, topic: str, packet: bytes) -> None:
        self.broker.publish(topic, packet)

    def receive(self, timeout: float) -> bytes | Connected | None:
        if not self.mail:
            self.broker.wait(self, timeout)
        return self.mail.popleft() if self.mail else None

    def now(self) -> float:
        return self.broker.clock

    def close(self) -> None:
        self.broker.disconnect(self)
