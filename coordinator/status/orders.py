"""The operator's orders, and how far each has got."""

from collections import Counter, defaultdict
from datetime import datetime

from msgspec import Struct

from coordinator.store.folder import Store
from coordinator.store.policies import EVERYONE, device_scope, group_scope
from protocol.wire.messages import SilenceOrder


class PolicyReport(Struct, frozen=True):
    scope: str  # "all", "group NAME" or "device NAME"
    limits: dict[str, int]
    silences: list[SilenceOrder]
    applied: int  # devices
    waiting: list[str]
    refused: list[str]


class LabelReport(Struct, frozen=True):
    device: str
    id: str
    label: str
    asked: datetime
    outcome: str  # "waiting", "labelled", or why not


class OrdersReport(Struct, frozen=True):
    groups: dict[str, int]  # and their devices
    policies: list[PolicyReport]
    labels: list[LabelReport]  # the latest first


def report(store: Store) -> OrdersReport:
    policies, members = store.policies, [m for m in store.members.values() if m.state != "removed"]
    names = defaultdict[tuple[str, str], list[str]](list)  # by scope and standing
    for member in members:
        standing = policies.standing_of(member) or "waiting"  # one that has yet to join
        for scope in (EVERYONE, group_scope(member.group), device_scope(member.name)):
            names[scope, standing].append(member.name)
    scopes, known = {scope for scope, _ in names}, {member.name for member in members}
    return OrdersReport(
        dict(sorted(Counter(member.group for member in members if member.group).items())),
        [
            PolicyReport(
                scope,
                policy.limits,
                policy.silences,
                len(names[scope, "applied"]),
                names[scope, "waiting"],
                names[scope, "refused"],
            )
            for scope, policy in sorted(policies.by_scope.items(), key=_widest_first)
            if not store.groups or (scope in scopes and scope != EVERYONE)
        ],
        [
            LabelReport(e.device, e.order.id, e.order.label, e.asked, e.outcome or "waiting")
            for e in reversed(policies.labellings)
            if e.device in known
        ],
    )


def _widest_first(entry: tuple[str, object]) -> tuple[bool, str]:
    return entry[0].startswith(device_scope("")), entry[0]
