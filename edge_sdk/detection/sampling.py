"""Choose ordinary flows for the rolling sample, and hold them back until they are above suspicion.

A few are kept of each hour, with rare services ahead of busy ones. They wait for a day, and go if
their host gets a finding meanwhile. Only on its first day does a gateway not wait so long: it has
no baseline yet, so whatever the fleet's model does not know as an attack looks ordinary.
"""

import heapq
import random
import time
from collections import Counter
from collections.abc import Iterator

import msgspec

from edge_sdk.detection.answers import Answers
from edge_sdk.detection.behaviour import SECOND
from edge_sdk.detection.findings import noted
from edge_sdk.detection.hosts import Key
from edge_sdk.store.journal import Note, NotedFlow
from edge_sdk.store.silences import Matcher
from protocol.origins import EARLIEST, address, time_of

_HOUR, _HOURS_A_DAY = 3600 * SECOND, 24
_AN_HOUR, _AN_HOUR_AT_FIRST = 64, 256  # flows
_MOST_SERVICES = 4096


class Sampler:
    """Its hours pass with the log's times, and a silence counts as one at most.

    So a backlog teaches as much as it would have live, and no jump of a clock ends a day.
    """

    def __init__(self, *, is_first_day: bool) -> None:
        self.is_first_day, self.now = is_first_day, 0
        self.changed = set[int]()  # hours
        self.hours: dict[int, list[NotedFlow]] = {}
        self._age, self._day = 0, 0
        self._chosen = list[tuple[float, int]]()  # of this hour: minus a priority, and a place
        self._seen, self._dice = Counter[tuple[str, str]](), random.Random(0)

    def hear(self, answers: Answers, silences: Matcher, suspects: set[Key]) -> None:
        """Nothing is taken that the model, its correction or a person has had a doubt about."""
        present, most = time.time_ns() // 1000, _AN_HOUR_AT_FIRST if self.is_first_day else _AN_HOUR
        doubted = {
            *answers.alerts - answers.unseen.keys(),
            *answers.fleet_labels,
            *answers.silenced,
        }
        is_suspect = _Suspects(suspects)
        for place, origin in enumerate(answers.origins):
            when = time_of(origin.time)
            self._advance(when if EARLIEST <= when <= present else present, present)
            if place in doubted or is_suspect(address(origin.src_ip), address(origin.dest_ip)):
                continue
            if len(self._seen) >= _MOST_SERVICES:
                self._seen.clear()
            self._seen[service := (origin.src_ip, origin.dest_port)] += 1
            priority = -self._dice.random() * self._seen[service]
            is_wanted = len(self._chosen) < most or priority > self._chosen[0][0]
            if is_wanted and not silences.covering(origin):
                self._keep(noted(answers, place), priority, most)

    def exclude(self, suspects: set[Key]) -> None:
        is_suspect = _Suspects(suspects)
        for hour, flows in self.hours.items():
            if len(kept := [f for f in flows if not is_suspect(*f.origin[1:])]) < len(flows):
                self.replace(hour, kept)

    def replace(self, hour: int, flows: list[NotedFlow]) -> None:
        self.hours[hour] = flows
        self.changed.add(hour)
        if hour == self._hour:
            self._chosen = [(-0.5, place) for place in range(len(flows))]

    @property
    def is_due(self) -> bool:
        return self._hour // _HOURS_A_DAY > self._day

    def take_due(self) -> Iterator[list[NotedFlow]]:
        """Once a day, the flows that have waited long enough."""
        wait = 1 if self.is_first_day else _HOURS_A_DAY
        self._day, self.is_first_day = self._hour // _HOURS_A_DAY, False
        for hour in [hour for hour in sorted(self.hours) if hour + wait < self._hour]:
            self.changed.add(hour)
            if flows := self.hours.pop(hour):
                yield flows

    def note(self) -> Note:
        """Its clock. The time of day is left out, since it is that of a flow."""
        return Note(body=msgspec.msgpack.encode((self._age, self._day)))

    def resume(self, note: Note) -> None:
        self._age, self._day = msgspec.msgpack.decode(note.body)

    @property
    def _hour(self) -> int:
        return self._age // _HOUR

    def _advance(self, when: int, present: int) -> None:
        if not 0 < self.now <= present:  # at a start, or after the clock was put back
            self.now = when
        elif when > self.now:
            hour, self._age, self.now = self._hour, self._age + min(when - self.now, _HOUR), when
            if self._hour != hour:
                self._chosen, self._seen = [], Counter()

    def _keep(self, flow: NotedFlow, priority: float, most: int) -> None:
        flows = self.hours.setdefault(self._hour, [])
        self.changed.add(self._hour)
        if len(self._chosen) < most:
            heapq.heappush(self._chosen, (priority, len(flows)))
            flows.append(flow)
        else:
            flows[place := self._chosen[0][1]] = flow
            heapq.heapreplace(self._chosen, (priority, place))


class _Suspects:
    def __init__(self, hosts: set[Key]) -> None:
        self._sources = {address(host) for host, way in hosts if way == "outbound"}
        self._destinations = {address(host) for host, way in hosts if way == "inbound"}

    def __call__(self, source: bytes, destination: bytes) -> bool:
        return source in self._sources or destination in self._destinations
