"""How fast a member publishes: as fast as it can, until it knows of a limit."""

import threading
import time
from collections import deque
from collections.abc import Callable

from protocol.transport.broker import LOWEST_RATE, MANAGED_RATE

_SHARE = 0.75  # of a limit. The rest is for packets that TCP holds back, and delivers together
_OPEN_WINDOW = 256
_FEWEST_UNDER_WAY, _MOST_UNDER_WAY = 4, 20
_MEMORY_SECONDS = 24 * 3600.0


class Pace:
    """Limits are in packets a second. One that it had to learn is kept for a day."""

    def __init__(
        self, stated: int | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._stated, self._clock = stated, clock
        self._learnt, self._learnt_until = 0, -float("inf")
        self._last_second: deque[float] = deque()
        self._busiest, self._next_turn = 0, -float("inf")
        self._lock = threading.Lock()

    @property
    def limit(self) -> int | None:
        return self._learnt if self._clock() < self._learnt_until else self._stated

    @property
    def window(self) -> int:
        """How many packets may be unacknowledged."""
        if (limit := self.limit) is None:
            return _OPEN_WINDOW
        return min(max(limit // 5, _FEWEST_UNDER_WAY), _MOST_UNDER_WAY)

    def take_turn(self) -> float:
        """The seconds that the next packet must wait."""
        with self._lock:
            now, limit = self._clock(), self.limit
            turn = max(now, self._next_turn)
            self._next_turn = turn + (1 / (_SHARE * limit) if limit else 0)
            self._last_second.append(turn)
            while self._last_second[0] <= turn - 1:
                self._last_second.popleft()
            self._busiest = max(self._busiest, len(self._last_second))
            return turn - now

    def review(self, *, overran: bool) -> bool:
        """After a connection. Whether it has slowed down, which it does if that could help."""
        with self._lock:
            busiest, self._busiest, limit = self._busiest, 0, self.limit
            slower = max(min(limit // 2 if limit else MANAGED_RATE, busiest), LOWEST_RATE)
            if not overran or busiest <= LOWEST_RATE or slower == limit:
                return False
            self._learnt = min(slower, MANAGED_RATE)
            self._learnt_until = self._clock() + _MEMORY_SECONDS
            return True
