"""What a channel needs from a transport."""

from typing import Protocol


class Connected:
    """The link is up, for the first time or again. Packets may have been missed before."""


class Link(Protocol):
    """Delivers packets late, twice, out of order or not at all."""

    def publish(self, topic: str, packet: bytes) -> None: ...

    def receive(self, timeout: float) -> bytes | Connected | None:
        """The next event, or None after `timeout` seconds."""

    def now(self) -> float:
        """Seconds on the clock that `timeout` is measured by."""

    def close(self) -> None: ...
