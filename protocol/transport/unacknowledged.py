"""The packets of one connection that the broker has yet to acknowledge."""

import threading


class Unacknowledged:
    """Packets go by MQTT's identifiers."""

    def __init__(self) -> None:
        self.acknowledged = 0
        self._change = threading.Condition()
        self._waiting: dict[int, int] = {}  # the place of each among all that were sent
        self._early: set[int] = set()  # acknowledged before their sender had noted them
        self._sent, self._abandoned = 0, False

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def oldest(self) -> int | None:
        """Its place, which unlike its identifier is never used again."""
        with self._change:
            return next(iter(self._waiting.values()), None)

    def await_room(self, window: int, timeout: float) -> bool:
        with self._change:
            return self._change.wait_for(lambda: self._abandoned or len(self) < window, timeout)

    def add(self, identifier: int) -> None:
        with self._change:
            self._sent += 1
            if identifier in self._early:
                self._early.remove(identifier)
            else:
                self._waiting[identifier] = self._sent

    def acknowledge(self, identifier: int) -> None:
        with self._change:
            self.acknowledged += 1
            if self._waiting.pop(identifier, None) is None:
                self._early.add(identifier)
            self._change.notify()

    def abandon(self) -> None:
        """Nobody waits for room any longer."""
        with self._change:
            self._abandoned = True
            self._change.notify_all()
