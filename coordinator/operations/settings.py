"""Commands that reach into gateways: groups, limits, silences and labels. And acknowledging."""

import re

from msgspec.structs import replace

from coordinator.operations.command import Command, Context, Names, Spec, Word, Words
from coordinator.operations.refusals import require_fleet
from coordinator.status import concerns, orders
from coordinator.status.orders import OrdersReport
from coordinator.store.folder import Store
from coordinator.store.policies import EVERYONE, Labelling, Policy, device_scope, group_scope
from coordinator.store.records import now
from edge_sdk.common.readers.labels import class_index
from edge_sdk.common.readers.tables.table import fold
from protocol.errors import InvalidInput, NotFound, WrongState
from protocol.settings import UNFAMILIAR, checked_limit, new_silence, with_silence
from protocol.wire.messages import LabelOrder

_GROUP = re.compile(r"[a-z0-9][a-z0-9_-]{0,62}")
_ID = re.compile(r"[0-9a-f]{16}")
_MOST_WAITING, _LABELLINGS_KEPT = 100, 200


def group_name(text: str) -> str:
    if not _GROUP.fullmatch(name := text.strip().lower()):
        raise InvalidInput(f"{text[:70]!r} cannot name a group; use letters, digits, '-' and '_'")
    return name


def put_in_group(store: Store, names: list[str], group: str) -> None:
    with store.editing_policies():
        for member in map(store.member, names):
            store.members[member.name] = replace(member, group=group and group_name(group))


class Group(Command[None], frozen=True):
    """Put devices in a group, or with an empty name in none."""

    spec = Spec("group", "POST /devices/group", logs=("names", "group"))
    names: Names
    group: Word

    def run(self, context: Context) -> None:
        put_in_group(context.store, self.names, self.group)


class ShowOrders(Command[OrdersReport], frozen=True):
    """The limits, silences and labels that were ordered, and who has applied them."""

    spec = Spec("orders", "GET /orders", "viewer", for_groups=True)

    def run(self, context: Context) -> OrdersReport:
        return orders.report(context.store)


class _Scoped(Command[None], frozen=True, kw_only=True):
    """For some devices, for a group, or for the whole fleet."""

    devices: Words = []
    group: Word | None = None
    everyone: bool = False

    def within(self, shown: Store) -> Command[None]:
        if self.everyone:
            require_fleet("this token")
        if self.group is not None and group_name(self.group) not in shown.groups:
            raise _no_group(self.group)
        return super().within(shown)

    def run(self, context: Context) -> None:
        store = context.store
        with store.editing_policies() as policies:
            for scope in self._scopes(store):
                self.change(store, policies.by_scope.setdefault(scope, Policy()))

    def change(self, store: Store, policy: Policy) -> None:
        raise NotImplementedError

    def _scopes(self, store: Store) -> list[str]:
        if bool(self.devices) + (self.group is not None) + self.everyone != 1:
            raise InvalidInput("name one of these: some devices, a group, or all")
        if self.group is None:
            members = list(map(store.member, dict.fromkeys(self.devices)))
            for member in (each for each in members if each.state == "removed"):
                raise WrongState(f"{member.name} was removed, and takes no orders")
            return [device_scope(member.name) for member in members] or [EVERYONE]
        scope, known = group_scope(name := group_name(self.group)), store.members_in_brief.values()
        if scope not in store.policies.by_scope and all(member.group != name for member in known):
            raise _no_group(name)
        return [scope]


class SetLimits(_Scoped, frozen=True):
    """Order limits. One that is null goes back to what the gateway's owner has set."""

    spec = Spec(
        "set_limits",
        "POST /orders/limits",
        logs=("devices", "group", "everyone"),
        for_groups=True,
    )
    limits: dict[Word, int | None]

    def details(self) -> dict[str, object]:
        limits = [f"{name} {'unset' if n is None else n}" for name, n in self.limits.items()]
        return super().details() | {"limits": limits}

    def change(self, store: Store, policy: Policy) -> None:
        if not self.limits:
            raise InvalidInput("name a limit to set")
        for name, value in self.limits.items():
            if value is not None:
                policy.limits[name] = checked_limit(name, value)
            elif policy.limits.pop(name, None) is None:
                raise NotFound(f"no limit {name[:40]!r} was ordered there")


class AddSilence(_Scoped, frozen=True):
    """Order a silence."""

    spec = Spec(
        "add_silence",
        "POST /orders/silence",
        logs=("devices", "group", "everyone", "port", "label", "until"),
        for_groups=True,
    )
    address: Word
    port: int | None = None
    label: Word | None = None
    until: Word | None = None

    def change(self, store: Store, policy: Policy) -> None:
        label = self.label
        if label is not None:
            label = UNFAMILIAR if fold(label) == UNFAMILIAR else _class_named(store, label)
        new = new_silence(self.address, self.port, label, self.until)
        policy.silences = with_silence(policy.silences, new)


class RemoveSilence(Command[None], frozen=True):
    """End a silence that was ordered."""

    spec = Spec("remove_silence", "POST /orders/unsilence", logs=("id",), for_groups=True)
    id: Word

    def within(self, shown: Store) -> Command[None]:
        own = orders.report(shown).policies
        if all(silence.id != self.id for policy in own for silence in policy.silences):
            raise self._unknown()
        return self

    def run(self, context: Context) -> None:
        with context.store.editing_policies() as policies:
            for policy in policies.by_scope.values():
                if len(kept := [s for s in policy.silences if s.id != self.id]) < len(
                    policy.silences
                ):
                    policy.silences = kept
                    return
            raise self._unknown()

    def _unknown(self) -> NotFound:
        return NotFound(f"there is no silence {self.id[:40]!r}; `rescind orders` lists them")


class Label(Command[None], frozen=True):
    """Have a gateway label one of its findings or flows."""

    spec = Spec("label", "POST /orders/label", logs=("device", "label", "share"), for_groups=True)
    device: Word
    id: Word
    label: Word
    share: bool = False

    def within(self, shown: Store) -> Command[None]:
        if self.share:
            require_fleet("this token")
        shown.member(self.device)
        return self

    def run(self, context: Context) -> None:
        store, name = context.store, self.id.strip().lower()
        if not _ID.fullmatch(name):
            raise InvalidInput(f"{self.id[:40]!r} is no id; a finding's has 16 letters and digits")
        with store.editing_policies() as policies:
            if (member := store.member(self.device)).state != "active":
                raise WrongState(f"{member.name} is {member.state}, and takes no orders")
            if len(policies.orders_for(member).labels) >= _MOST_WAITING:
                raise WrongState(f"{_MOST_WAITING} labels await {member.name} already")
            policies.last_number += 1
            order = LabelOrder(
                policies.last_number, name, _class_named(store, self.label), self.share
            )
            old, recent = (
                policies.labellings[:-_LABELLINGS_KEPT],
                policies.labellings[-_LABELLINGS_KEPT:],
            )
            waiting = [each for each in old if not each.outcome]
            policies.labellings = [*waiting, *recent, Labelling(member.name, order, now())]


class Acknowledge(Command[None], frozen=True):
    """Take concerns off the list, until they come up anew."""

    spec = Spec("acknowledge", "POST /acknowledge", logs=("kind", "subjects"), for_groups=True)
    kind: Word
    subjects: Words = []  # devices or requests; none stands for all

    def within(self, shown: Store) -> Command[None]:
        own = [each.subject for each in concerns.chosen(shown, self.kind, self.subjects)]
        if not all(own):
            require_fleet("this token")
        return replace(self, subjects=own)

    def run(self, context: Context) -> None:
        store = context.store
        found = concerns.chosen(store, self.kind, self.subjects)
        with store.database.transaction():
            store.acknowledged |= {each.key: each.occasion for each in found}


def _class_named(store: Store, name: str) -> str:
    classes = store.model.classes
    if (index := class_index(classes, name)) in classes.masked:
        raise WrongState(f"the class {name} was forgotten")
    return classes.names[index]


def _no_group(name: str) -> NotFound:
    return NotFound(f"there is no group {name[:70]!r}; `rescind devices` shows them")
