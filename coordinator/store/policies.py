"""What the operator wants of all gateways, of a group or of one, and the orders that follow."""

from datetime import datetime

from msgspec import Struct

from coordinator.store.records import Member
from protocol.settings import MOST_SILENCES
from protocol.wire.messages import LabelOrder, Orders, SilenceOrder

EVERYONE = "all"


def group_scope(group: str) -> str:
    return f"group {group}"


def device_scope(name: str) -> str:
    return f"device {name}"


class Policy(Struct):
    limits: dict[str, int] = {}
    silences: list[SilenceOrder] = []


class Labelling(Struct):
    device: str
    order: LabelOrder
    asked: datetime
    outcome: str = ""  # empty while it waits


class Policies(Struct):
    by_scope: dict[str, Policy] = {}
    labellings: list[Labelling] = []  # the oldest first
    last_number: int = 0

    def orders_for(self, member: Member) -> Orders:
        """A device's own limit comes before its group's, and silences add up."""
        if member.state != "active":
            return Orders()
        scopes = EVERYONE, group_scope(member.group), device_scope(member.name)
        policies = list(filter(None, map(self.by_scope.get, scopes)))
        return Orders(
            dict(sorted({n: v for policy in policies for n, v in policy.limits.items()}.items())),
            [each for policy in policies for each in policy.silences][-MOST_SILENCES:],
            [e.order for e in self.labellings if e.device == member.name and not e.outcome],
        )

    def standing_of(self, member: Member) -> str:
        """Empty if it has no orders."""
        if (digest := self.orders_for(member).digest) != member.compliance.digest:
            return "waiting"
        return "refused" if digest and member.compliance.is_refused else "applied" if digest else ""

    def forget_device(self, name: str) -> None:
        self.by_scope.pop(device_scope(name), None)
        self.labellings = [each for each in self.labellings if each.device != name]
