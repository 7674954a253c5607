"""What a channel needs from a transport."""

from typing import Literal, Protocol

from msgspec import Struct

Stage = Literal["DNS", "TCP", "clock", "TLS", "login", "ACL", "size"]
KEEP_ALIVE = 30  # seconds; a broker gives up on a client after one and a half of them
GONE = b"gone:"  # a device's last will. As the link delivers it, the device's name follows


class Connected:
    """The link is up, for the first time or again. Packets may have been missed before."""


class Outage(Struct, frozen=True):
    """Why a link is down."""

    stage: Stage
    detail: str
    remedy: str = ""  # where the usual one for that stage would mislead


class Link(Protocol):
    """Delivers packets late, twice, out of order or not at all."""

    @property
    def outage(self) -> Outage | None: ...

    @property
    def turned_away(self) -> int:
        """How many packets came faster than their sender may send."""

    @property
    def is_sending(self) -> bool:
        """Whether packets that were published have yet to reach the broker."""

    def publish(self, topic: str, packet: bytes) -> None: ...

    def receive(self, timeout: float) -> bytes | Connected | None:
        """The next event, or None after `timeout` seconds."""

    def now(self) -> float:
        """Seconds on the clock that `timeout` is measured by."""

    def close(self) -> None: ...


MAX_PACKET = 96_000
