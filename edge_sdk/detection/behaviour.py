"""What a host's odd flows add up to: a flood, a scan, a beacon, or just too many of them.

Each rule looks only at *evidence*: flows that the model calls attacks, or that are unlike the
site's ordinary traffic. On all flows the same rules would report every browser and every clock.
The thresholds were chosen on the tuning logs of `rescind-bench days`.
"""

import statistics
from collections.abc import Iterator
from itertools import pairwise
from typing import Literal, NamedTuple

from msgspec import Struct

Kind = Literal["flood", "scan", "beacon", "attack", "new"]

SECOND = 10**6  # times are in microseconds, by the log's own clock
_WINDOW = 300 * SECOND
_FLOOD_FLOWS, _FLOOD_PACKETS = 1000, 10_000  # to one service, within the window
_SCANNED = 25  # addresses or ports, within the window
_MOST_REPLIES = 2  # packets, for a flow that came to nothing
_BEATS, _BEATS_KEPT, _LEAST_GAP = 8, 16, 5 * SECOND
_LEAST_SPAN, _MOST_JITTER = 600 * SECOND, 0.2
_ENOUGH, _HALF_LIFE = 4.5, 6 * 3600 * SECOND  # five sure flows in an hour or so
_MILD = 0.1  # what a flow weighs that is only somewhat unfamiliar, and the share that may be so
_MOST_SERVICES = 16


class Evidence(Struct, gc=False):
    place: int  # in its batch
    time: int
    peer: str
    port: str
    service: str  # the port, and for a flow that goes out also the peer
    label: str  # its class, or that it is unfamiliar
    is_alert: bool  # of a class
    weight: float  # up to 1 for a sure alert or a strange flow; 0 if only somewhat unfamiliar
    sent: float  # packets within the window
    replies: float

    @property
    def was_answered(self) -> bool:
        return self.replies > _MOST_REPLIES

    @property
    def may_be_probe(self) -> bool:
        return self.is_alert or not self.was_answered


class Pattern(NamedTuple):
    """The flows so far that have shown a kind of behaviour."""

    kind: Kind
    flows: int
    first: int
    seconds: float = 0.0  # between a beacon's contacts


class _Service(Struct, gc=False):
    peer: str  # of the first flow
    first: int
    flows: int = 0
    contacts: list[int] = []  # the latest
    burst: int = 0  # when the present window began
    burst_flows: int = 0
    burst_packets: float = 0.0


class _Score(Struct, gc=False):
    sure: float = 0.0
    mild: float = 0.0


class Behaviour(Struct):
    """Of one host in one direction. It holds a few dozen values at most."""

    now: int = 0
    traffic: float = 0.0  # all its flows; like the scores, it decays
    scores: dict[str, _Score] = {}  # by label
    services: dict[str, _Service] = {}  # the latest last
    peers: dict[str, int] = {}  # that were probed lately, and when
    ports: dict[str, int] = {}

    def pattern(self, flow: Evidence, *, is_inbound: bool) -> Pattern | None:
        """Take a flow in. Outsiders poll a server all the time, so they make no beacon."""
        service = self.services.pop(flow.service, None) or _Service(flow.peer, flow.time)
        self.services[flow.service], service.flows = service, service.flows + 1
        if len(self.services) > _MOST_SERVICES:
            del self.services[min(list(self.services)[:-1], key=lambda s: self.services[s].flows)]
        found = _flood(service, flow) or self._scan(flow)
        return found or (None if is_inbound else _beacon(service, flow))

    def adds_up(self, flow: Evidence) -> bool:
        """Whether it now has too many flows under this label.

        A baseline calls some ordinary flows unfamiliar, so those count only beyond a share of all.
        """
        score = self.scores.setdefault(flow.label, _Score())
        score.sure, score.mild = score.sure + flow.weight, score.mild + (not flow.weight)
        return score.sure + _MILD * max(0, score.mild - _MILD * self.traffic) >= _ENOUGH

    def advance(self, now: int) -> None:
        """Flows are logged when they end, so an earlier time may follow a later one."""
        if not -_HALF_LIFE < now - self.now < SECOND:
            left, self.now = 0.5 ** (abs(now - self.now) / _HALF_LIFE), now
            self.traffic *= left
            for score in self.scores.values():
                score.sure, score.mild = score.sure * left, score.mild * left

    def contacts(self) -> Iterator[tuple[int, str]]:
        """Each peer that it holds, with the time of one of its flows."""
        yield from ((time, peer) for peer, time in self.peers.items())
        yield from ((service.first, service.peer) for service in self.services.values())

    def _scan(self, flow: Evidence) -> Pattern | None:
        if not flow.may_be_probe:
            return None
        self.peers[flow.peer] = self.ports[flow.port] = flow.time
        for probed in (each for each in (self.peers, self.ports) if len(each) >= _SCANNED):
            for old in [key for key, time in probed.items() if abs(flow.time - time) > _WINDOW]:
                del probed[old]
            if len(probed) >= _SCANNED:
                self.peers, self.ports = {}, {}
                return Pattern("scan", len(probed), min(probed.values()))
        return None


def _flood(service: _Service, flow: Evidence) -> Pattern | None:
    if abs(flow.time - service.burst) > _WINDOW:
        service.burst, service.burst_flows, service.burst_packets = flow.time, 0, 0.0
    service.burst_flows += 1
    if not flow.was_answered:
        service.burst_packets += flow.sent
    if service.burst_flows >= _FLOOD_FLOWS or service.burst_packets >= _FLOOD_PACKETS:
        return Pattern("flood", service.burst_flows, service.burst)
    return None


def _beacon(service: _Service, flow: Evidence) -> Pattern | None:
    if any(abs(flow.time - time) < _LEAST_GAP for time in service.contacts[-2:]):
        return None
    service.contacts = sorted([*service.contacts, flow.time])[-_BEATS_KEPT:]
    if len(service.contacts) < _BEATS or flow.time - service.first < _LEAST_SPAN:
        return None
    gaps = [later - earlier for earlier, later in pairwise(service.contacts)]
    usual = statistics.median(gaps)
    if statistics.median(abs(gap - usual) for gap in gaps) > _MOST_JITTER * usual or not usual:
        return None
    return Pattern("beacon", service.flows, service.first, usual / SECOND)


def within_window(packets: float, seconds: float) -> float:
    return packets / max(1.0, seconds * SECOND / _WINDOW)
