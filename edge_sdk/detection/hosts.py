"""Gather alerts and unfamiliar flows into findings, by host, in bounded memory.

A flow belongs to the site's own end of it, so an attack from outside is its target's finding. It
joins the first of that host's findings that explains it. Else it counts towards the rules in
`behaviour`, and towards a plain finding for its class, which becomes a scan, a flood or a beacon
if most of its flows turn out to be one.
"""

import hashlib
import ipaddress
import math
import random
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from functools import lru_cache

import msgspec
from msgspec import Struct

from edge_sdk.detection.answers import Answers
from edge_sdk.detection.behaviour import Behaviour, Evidence, Pattern, within_window
from edge_sdk.detection.findings import LIFETIME, Case, Direction, Finding
from edge_sdk.store.journal import Note
from protocol.origins import Origin, address, time_of
from protocol.settings import UNFAMILIAR

MOST_HOSTS = 1024
_MOST_KEPT = 2048  # flows, in all hosts' cases together
_MOST_PUBLIC = 4096  # addresses whose flows are counted
_MOST_SERVICES = 16  # of one flood or beacon
_LEAST_WEIGHT = 0.2  # of an alert; one that the model is sure of weighs 1
_LATEST = 2**57  # in the year 6536

Key = tuple[str, Direction]


class Host(Struct):
    address: str
    direction: Direction
    behaviour: Behaviour = msgspec.field(default_factory=Behaviour)
    cases: dict[str, Case] = {}  # by their pattern, or else by "class/" and their flows' label

    def note(self) -> Note:
        """With all that an erasure must be able to find in it."""
        contacts, cases = set(self.behaviour.contacts()), self.cases.values()
        for case in cases:
            contacts |= {(case.last, case.last_peer), *((t, p) for p, t in case.peers.items())}
        return Note(
            [each.flow for case in cases for each in case.kept],
            [self._origin(when, peer) for when, peer in contacts],
            list(self.behaviour.scores.keys() | {name for case in cases for name in case.classes}),
            msgspec.msgpack.encode(self),
        )

    def _origin(self, when: int, peer: str) -> Origin:
        own, other = address(self.address), address(peer)
        return (when, other, own) if self.direction == "inbound" else (when, own, other)


class Hosts:
    """`secret` makes the ids, which so stay the same when a log is read again."""

    def __init__(self, secret: bytes, device: str | None) -> None:
        self.known = OrderedDict[Key, Host]()  # the longest quiet first
        self.changed = set[Key]()
        self._ended = list[tuple[Host, Case]]()
        self._secret, self._device, self._dice = secret, device, random.Random(0)
        self._public = Counter[str]()

    def hear(self, answers: Answers) -> None:
        sources, destinations = (Counter(each[end] for each in answers.origins) for end in (1, 3))
        traffic = {"outbound": sources, "inbound": destinations}
        for key, flow in self._evidence(answers):
            if (host := self.known.get(key)) is None:
                host = self.known[key] = Host(*key)
            self.known.move_to_end(key)
            self.changed.add(key)
            host.behaviour.advance(flow.time)
            host.behaviour.traffic += traffic[key[1]].pop(key[0], 0)
            self._take(host, flow, answers)
        for direction, counts in traffic.items():
            for (name, _), host in (each for each in self.known.items() if each[0][1] == direction):
                host.behaviour.traffic += counts.get(name, 0)
        self._make_room()

    def news(self) -> Iterator[tuple[Host, Case, bool]]:
        """The findings that have grown since they were reported, and whether each has ended."""
        ended, self._ended = self._ended, []
        yield from ((host, case, True) for host, case in ended if case.flows > case.reported)
        for host in list(self.known.values()):
            grown = (c for c in host.cases.values() if c.id and c.flows > c.reported)
            yield from ((host, case, False) for case in grown)

    def report(self, host: Host, case: Case) -> Finding:
        case.reported = case.flows
        self.changed.add((host.address, host.direction))
        return case.finding(host.address, host.direction, self._device)

    def suspects(self, now: int) -> set[Key]:
        """Those that have a finding of the last day."""
        return {
            key
            for key, host in self.known.items()
            if any(case.id and abs(now - case.last) < LIFETIME for case in host.cases.values())
        }

    def _evidence(self, answers: Answers) -> Iterator[tuple[Key, Evidence]]:
        numeric, places = answers.model.encoder.schema.numeric, sorted(answers.alerts)
        strange, now = answers.site.strange if answers.site else math.inf, time.time_ns() // 1000
        columns = (
            answers.batch.flows.numbers[places, numeric.index(name)].tolist()
            if name in numeric
            else [unknown] * len(places)
            for name, unknown in (("src_packets", 1), ("dest_packets", math.inf), ("duration", 0))
        )
        for place, sent, replies, seconds in zip(places, *columns, strict=True):
            written, source, _, destination, port, *_ = answers.origins[place]
            when = when if 0 < (when := time_of(written)) < _LATEST else now
            source, destination, label = (
                _spelled(source),
                _spelled(destination),
                answers.labels[place],
            )
            key: Key = source, "outbound"
            peer, service = destination, f"{destination} {port}"
            if self._is_inbound(source, destination):
                key, peer, service = (destination, "inbound"), source, port
            if is_alert := place not in answers.unseen:
                weight = max(_LEAST_WEIGHT, 2 * answers.scores[place] - 1)
            else:
                weight = float(answers.unseen[place] > strange)
            sent = within_window(sent, seconds)
            flow = Evidence(
                place, when, peer, port, service, label, is_alert, weight, sent, replies
            )
            yield key, flow

    def _is_inbound(self, source: str, destination: str) -> bool:
        """Between two public addresses, the site's is the one that is in more flows."""
        if not (_is_public(source) and _is_public(destination)):
            return _is_public(source) and bool(destination)
        public = self._public
        if len(public) >= _MOST_PUBLIC:
            public = self._public = Counter(dict(public.most_common(_MOST_PUBLIC // 8)))
        public[source] += 1
        public[destination] += 1
        return public[destination] >= public[source]

    def _take(self, host: Host, flow: Evidence, answers: Answers) -> None:
        cases, plain = host.cases, f"class/{flow.label}"
        for name in [n for n, case in cases.items() if abs(flow.time - case.first) >= LIFETIME]:
            self._end(host, cases.pop(name))
        if case := _explaining(host, flow):
            return case.take(flow, answers, self._dice)
        if plain not in cases:
            cases[plain] = Case("attack" if flow.is_alert else "new", flow.time, flow.time)
        (case := cases[plain]).take(flow, answers, self._dice)
        has_enough = host.behaviour.adds_up(flow)
        is_inbound = host.direction == "inbound"
        if flow.peer and (found := host.behaviour.pattern(flow, is_inbound=is_inbound)):
            case = self._specify(host, plain, found, flow, answers)
        elif not has_enough:
            return None
        case.id = case.id or self._new_id(host, case, flow)
        return None

    def _specify(
        self, host: Host, plain: str, found: Pattern, flow: Evidence, answers: Answers
    ) -> Case:
        """Give a pattern its case: the host's earlier one, the plain one, or a new one."""
        general, case = host.cases[plain], host.cases.get(found.kind)
        is_slow_scan = found.kind == "scan" and flow.is_alert  # whose alerts would all join it
        if case is None and (is_slow_scan or general.flows <= 2 * found.flows):
            case = host.cases[found.kind] = host.cases.pop(plain)
            case.kind, case.flows = found.kind, max(case.flows, found.flows)
            case.first, case.reported = min(case.first, found.first), 0
            del host.behaviour.scores[flow.label]
        else:
            case = host.cases.setdefault(found.kind, Case(found.kind, found.first, flow.time))
            case.take(flow, answers, self._dice)
            case.flows += found.flows - 1
        case.services = [*case.services, flow.service][-_MOST_SERVICES:]
        case.seconds = case.seconds or found.seconds
        host.behaviour.services.pop(flow.service, None)
        return case

    def _new_id(self, host: Host, case: Case, flow: Evidence) -> str:
        facts = host.address, host.direction, case.kind, case.first, flow.label, case.kept[0].flow
        packed = msgspec.msgpack.encode(facts)
        return hashlib.blake2b(packed, digest_size=8, key=self._secret).hexdigest()

    def _end(self, host: Host, case: Case) -> None:
        if case.id:
            self._ended.append((host, case))

    def _make_room(self) -> None:
        kept = {k: sum(len(c.kept) for c in host.cases.values()) for k, host in self.known.items()}
        excess = sum(kept.values()) - _MOST_KEPT
        # Hosts without a finding go first, or a stream of one-offs would end every finding.
        for key in sorted(kept, key=lambda k: any(c.id for c in self.known[k].cases.values())):
            if excess <= 0 and len(self.known) <= MOST_HOSTS:
                break
            host, excess = self.known.pop(key), excess - kept[key]
            self.changed.add(key)
            for case in host.cases.values():
                self._end(host, case)


def _explaining(host: Host, flow: Evidence) -> Case | None:
    for kind in ("flood", "beacon"):
        if (case := host.cases.get(kind)) and flow.service in case.services:
            return case
    if (scan := host.cases.get("scan")) and flow.may_be_probe:
        is_other_attack = flow.label not in (UNFAMILIAR, *scan.classes) and flow.was_answered
        return None if is_other_attack else scan
    return None


@lru_cache(2**12)
def _spelled(text: str) -> str:
    """One address has one spelling, and what is no address has none."""
    return str(ipaddress.ip_address(packed)) if (packed := address(text)) else ""


@lru_cache(2**12)
def _is_public(spelled: str) -> bool:
    return bool(spelled) and ipaddress.ip_address(spelled).is_global
