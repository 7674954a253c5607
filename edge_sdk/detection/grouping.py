"""Fold an alert's repeats into one, with a count."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from edge_sdk.detection.answers import Detection
from protocol.errors import InvalidInput
from protocol.origins import time_of

LONGEST = 86_400  # seconds
MOST_OPEN = 4096  # groups; past that the oldest is reported early
MOST_IDS = 32  # that a group lists


@dataclass
class _Group:
    first: Detection
    number: int  # of the groups before it
    opened: float = field(default_factory=time.monotonic)
    count: int = 0
    ids: dict[str, None] = field(default_factory=dict)
    ends: list[tuple[int, str]] = field(default_factory=list)  # its earliest time and its latest

    def take(self, alert: Detection, seconds: float) -> bool:
        """Not if the flows' own times would then span that long."""
        if alert.time and (microseconds := time_of(alert.time)):
            times = sorted([*self.ends, (microseconds, alert.time)])
            if times[-1][0] - times[0][0] >= seconds * 1e6:
                return False
            self.ends = [times[0], times[-1]]
        self.count += 1
        if len(self.ids) < MOST_IDS:
            self.ids[alert.id] = None
        return True

    def line(self) -> Detection:
        line = replace(self.first, count=self.count, ids=[*self.ids] if len(self.ids) > 1 else None)
        if self.count > 1 and self.ends:
            return replace(line, time=self.ends[0][1], last_time=self.ends[1][1])
        return line


class Groups:
    """Flows that are no alerts pass at once."""

    def __init__(self, seconds: float) -> None:
        if not 0 < seconds <= LONGEST:
            raise InvalidInput(f"a group lasts more than 0 and at most {LONGEST:,} seconds")
        self._seconds, self._opened = seconds, 0
        self._open = OrderedDict[Hashable, _Group]()
        self._waiting = OrderedDict[int, Callable[[], None]]()  # by the groups that it waits for

    def fold(self, found: Iterable[Detection]) -> Iterator[Detection]:
        """A file's lines do not depend on how fast it is read."""
        return self._until_the_end(line for each in found for line in self._take(each))

    def fold_live(self, arrivals: Iterable[Iterable[Detection]]) -> Iterator[Detection]:
        """After each arrival, which may be empty, the groups are reported whose time is up."""

        def lines() -> Iterator[Detection]:
            for found in arrivals:
                for each in found:
                    yield from self._take(each)
                yield from self._close(opened_by=time.monotonic() - self._seconds)

        return self._until_the_end(lines())

    def once_reported(self, action: Callable[[], None]) -> None:
        """Put an action off until all alerts so far are out. A later one may take its place."""
        self._waiting[self._opened] = action

    def _until_the_end(self, lines: Iterator[Detection]) -> Iterator[Detection]:
        try:
            yield from lines
        except Exception:  # the alerts before a bad row still count
            yield from self._close()
            raise
        yield from self._close()

    def _take(self, found: Detection) -> Iterator[Detection]:
        if not found.alert:
            yield found
            return
        group = self._open.get(key := _key(found))
        if group and group.take(found, self._seconds):
            return
        if group or len(self._open) >= MOST_OPEN:
            yield self._open.pop(key if group else next(iter(self._open))).line()
        self._open[key] = _Group(found, self._opened)
        self._open[key].take(found, self._seconds)
        self._opened += 1

    def _close(self, opened_by: float = float("inf")) -> Iterator[Detection]:
        while (oldest := next(iter(self._open.values()), None)) and oldest.opened <= opened_by:
            yield self._open.popitem(last=False)[1].line()
        reported, latest = oldest.number if oldest else self._opened, None
        for number in [number for number in list(self._waiting) if number <= reported]:
            latest = self._waiting.pop(number)
        if latest:
            latest()


def _key(alert: Detection) -> Hashable:
    """Without addresses, only equal features make a repeat."""
    if alert.src_ip or alert.dest_ip:
        return alert.label, alert.src_ip, alert.dest_ip, alert.dest_port
    return alert.label, alert.id
