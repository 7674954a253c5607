"""A finding: one host's behaviour of one kind, over a day at most, and how it is put into words."""

import random
from datetime import timedelta
from typing import Literal

from msgspec import Struct

from edge_sdk.common.readers.origins import in_utc
from edge_sdk.common.storage.layout import packed
from edge_sdk.detection.answers import Answers, Detection
from edge_sdk.detection.behaviour import SECOND, Evidence, Kind
from edge_sdk.store.journal import NotedFlow
from protocol.origins import EPOCH, address, time_of
from protocol.settings import UNFAMILIAR

Severity = Literal["low", "medium", "high"]
Direction = Literal["outbound", "inbound"]

LIFETIME = 86_400 * SECOND
MOST_KEPT = 32  # flows of a finding, which `label` stores
_EXAMPLES = 5
_MOST_COUNTED = 100  # peers, and ports


class Finding(Struct, frozen=True):
    id: str  # an update has the same
    kind: Kind
    host: str | None  # unless the flows have no addresses
    direction: Direction  # whether the host began the flows
    severity: Severity
    summary: str
    flows: int
    classes: dict[str, int]  # of the flows that it has seen itself, by their answers
    peers: int  # up to 100
    ports: int  # likewise
    first_time: str
    last_time: str
    examples: list[Detection]
    device: str | None


class Kept(Struct, frozen=True, gc=False):
    flow: NotedFlow
    detection: Detection
    service: str


class Case(Struct):
    """The flows that belong together. It is a finding once it has an `id`."""

    kind: Kind
    first: int
    last: int
    id: str = ""
    flows: int = 0
    last_peer: str = ""
    classes: dict[str, int] = {}
    peers: dict[str, int] = {}  # and the time of the first flow with each
    ports: set[str] = set()
    services: list[str] = []  # that it floods, or keeps calling
    seconds: float = 0.0  # between a beacon's contacts
    kept: list[Kept] = []  # an even sample
    reported: int = 0  # flows, at the last report

    def take(self, flow: Evidence, answers: Answers, dice: random.Random) -> None:
        self.flows += 1
        self.classes[flow.label] = self.classes.get(flow.label, 0) + 1
        if flow.time >= self.last:
            self.last, self.last_peer = flow.time, flow.peer
        elif flow.time < self.first:
            self.first = flow.time
        if len(self.peers) < _MOST_COUNTED:
            self.peers.setdefault(flow.peer, flow.time)
        if len(self.ports) < _MOST_COUNTED:
            self.ports.add(flow.port)
        if len(self.kept) < MOST_KEPT:
            self.kept.append(_kept(flow, answers))
        elif (slot := int(dice.random() * self.flows)) < MOST_KEPT:
            self.kept[slot] = _kept(flow, answers)

    def finding(self, host: str, direction: Direction, device: str | None) -> Finding:
        step = max(1, len(self.kept) // _EXAMPLES)
        return Finding(
            self.id,
            self.kind,
            host or None,
            direction,
            self._severity(direction),
            self._summary(host, direction),
            self.flows,
            dict(sorted(self.classes.items(), key=lambda pair: -pair[1])),
            len(self.peers.keys() - {""}),
            len(self.ports - {""}),
            in_utc(EPOCH + timedelta(microseconds=self.first)),
            in_utc(EPOCH + timedelta(microseconds=self.last)),
            [each.detection for each in self.kept[::step][:_EXAMPLES]],
            device,
        )

    def _severity(self, direction: Direction) -> Severity:
        """A host that attacks is taken over already. One that is probed is merely reachable."""
        is_named = 2 * self.classes.get(UNFAMILIAR, 0) < sum(self.classes.values())
        if self.kind == "flood" or (is_named and direction == "outbound"):
            return "high"
        if self.kind == "new" or (self.kind == "scan" and direction == "inbound"):
            return "low"
        return "medium"

    def _summary(self, host: str, direction: Direction) -> str:
        label, who = max(self.classes, key=self.classes.__getitem__), host or "An unknown host"
        peers, ports = _some(set(self.peers), "", "addresses"), _some(self.ports, "port ", "ports")
        flows = "1 flow" if self.flows == 1 else f"{self.flows:,} flows"
        like = "unlike this site's ordinary traffic" if label == UNFAMILIAR else f"of class {label}"
        if direction == "inbound":
            known = {"flood": "is being flooded", "scan": "is being probed"}
            what = known.get(self.kind, f"gets flows {like}")
            advice = "check that it should be reachable from there, and block the sources if not"
            return f"{who} {what} from {peers}, on {ports} ({flows}); {advice}."
        what, advice = {
            "flood": (f"is flooding {peers} on {ports}", "cut it off, and look for malware"),
            "scan": (
                f"is scanning {peers} on {ports}",
                "look for malware, or silence it if it is your own scanner",
            ),
            "beacon": (
                f"calls {peers} on {ports} about every {self.seconds:,.0f} s, with flows {like}",
                "find the program that does, since malware calls home so",
            ),
            "attack": (f"sends flows {like} to {peers} on {ports}", "examine that host"),
            "new": (
                f"sends flows {like} to {peers} on {ports}",
                "check what has changed on it, and label this finding if that is harmless",
            ),
        }[self.kind]
        return f"{who} {what} ({flows}); {advice}."


def noted(answers: Answers, place: int, name: str = "") -> NotedFlow:
    flows, origin = answers.batch.flows[place : place + 1], answers.origins[place]
    ((numbers, _),), ends = packed(flows), (address(origin.src_ip), address(origin.dest_ip))
    return NotedFlow(name, numbers, flows.words[0].tolist(), (time_of(origin.time), *ends))


def _kept(flow: Evidence, answers: Answers) -> Kept:
    (detection,) = answers.detections([flow.place])
    return Kept(noted(answers, flow.place, detection.id), detection, flow.service)


def _some(values: set[str], one: str, several: str) -> str:
    if len(known := values - {""}) == 1:
        return f"{one}{min(known)}"
    if len(values) >= _MOST_COUNTED:
        return f"{_MOST_COUNTED} or more {several}"
    return f"{len(known) or 'unknown'} {several}"
