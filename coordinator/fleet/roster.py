"""Admit devices, learn their state, and keep each up to date with model and receipts."""

import logging
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import msgspec

from coordinator.fleet import moving, vitals
from coordinator.fleet.pki import credentials
from coordinator.fleet.wipes import Wipes
from coordinator.fleet.witnesses import Prover
from coordinator.store.folder import Store
from coordinator.store.policies import Policies
from coordinator.store.records import Member, PendingCredentials, now
from protocol.crypto import certificates
from protocol.crypto.keys import PublicKeys, Signed
from protocol.errors import Rejected
from protocol.model.manifest import Version
from protocol.receipts.withdrawal import acknowledgement, withdrawal_id
from protocol.release import RELEASE
from protocol.wire import messages
from protocol.wire.channel import Backoff, Channel
from protocol.wire.topics import device_of

_TURNS_KEPT = 6
_REMEMBERED_SECONDS = 600.0

_CHASE_SECONDS = 120.0  # after that a device is left alone until it speaks
_DOUBT_SECONDS = 8.0  # to answer, once the broker has called it gone
_LONGEST_DEPLOY_PAUSE = 8.0
_MOST_ORDERS = 16  # in one message
_SEEN_PRECISION = 60.0
_SILENCE_SECONDS = 2 * messages.CHECK_IN_SECONDS

log = logging.getLogger("rescind.roster")


class CloneDetector:
    """Notices agents that share one identity, as those on a cloned memory card do.

    They keep taking the connection from each other, while a restarted agent never returns.
    """

    def __init__(self) -> None:
        self._turns: dict[str, deque[str]] = {}
        self._found: dict[str, tuple[list[str], float]] = {}

    def hear(self, device: str, agent: str, moment: float) -> None:
        turns = self._turns.setdefault(device, deque(maxlen=_TURNS_KEPT))
        if turns and turns[-1] == agent:
            return
        turns.append(agent)
        returning = sorted({each for each in turns if turns.count(each) > 1})
        # One return could be a late packet from before a restart.
        if agent in returning and len(returning) > 1:
            if device not in self.found(moment):
                names = " and ".join(returning)
                log.error("%s is claimed by %s", device, names, extra={"device": device})
            self._found[device] = returning, moment + _REMEMBERED_SECONDS

    def found(self, moment: float) -> dict[str, list[str]]:
        return {device: agents for device, (agents, end) in self._found.items() if moment < end}


class _Sending(NamedTuple):
    version: Version
    agent: str
    at: float
    pause: float


def keys_of(store: Store, peer: str) -> PublicKeys | None:
    member = store.members.get(device_of(peer))
    if member is None or member.revoked:
        return None
    return member.keys if peer == member.name else member.invitation.keys


class Roster:
    def __init__(
        self, store: Store, channel: Channel, on_withdrawal: Callable[[str, Signed], None]
    ) -> None:
        self.online: set[str] = set()
        self.current: set[str] = set()  # online, and holding what it should
        self.clones = CloneDetector()
        self._store, self._channel, self._on_withdrawal = store, channel, on_withdrawal
        self._wipes = Wipes(store)
        self._latest_prover: Prover | None = None
        self._chased: dict[str, tuple[Backoff, float]] = {}
        self._doubted: dict[str, float] = {}  # and until when
        self._policies = -1, Policies()
        self._deployed: dict[str, _Sending] = {}
        self._caught_up = 0.0  # when no message last waited in line
        self._heard_at: OrderedDict[str, float] = OrderedDict()  # the longest silent first

    def admit(self, peer: str, join: messages.Join) -> None:
        with self._store.database.transaction():
            member = self._store.members[device_of(peer)]
            refusal = _refusal(member, join)
            if not refusal and not member.invitation.used:
                if self._wipes.installations(member):
                    member.lost_rows_in = member.canaries[-1].version
                self._wipes.begin(member, join.keys.signing)
                member.invitation.used, member.state, member.keys = True, "active", join.keys
                member.revision, member.counts, member.model = 0, [], None
                member.receipt_serial, member.tls_key, member.last_seen = 0, join.tls_key, now()
                member.handovers, member.speaks = 0, messages.PROTOCOL
                member.vitals, member.compliance = None, messages.Compliance()
                member.cosigned, member.alarm = None, ""
                self._drop(member.name)
                credentials.certify(self._store, member)
                self._store.members[member.name] = member
                log.info("%s joined", member.name, extra={"device": member.name})
        self._channel.send(peer, messages.Admission(refusal, "" if refusal else member.certificate))

    def greet(self, name: str, hello: messages.Hello) -> None:
        if hello.speaks < messages.PROTOCOL:
            return self._turn_away(name, hello)
        moment = self._channel.link.now()
        self.clones.hear(name, hello.agent, moment)
        carried = _carried(hello)
        self.follow_policies()
        if not self._record(name, hello):
            self._answer_stale(self._store.members[name], hello)
            raise Rejected("stale", "an earlier hello")
        self._heard_at[name] = moment
        self._heard_at.move_to_end(name)
        for withdrawal in hello.withdrawals:
            try:
                self._on_withdrawal(name, withdrawal)
            except Rejected as rejection:
                self._channel.drop(rejection)
        member = self._store.members[name]
        outcomes = self._outcomes(member, carried)
        self._send_standing(member, hello, outcomes, noted=hello.wipe)
        self._doubted.pop(name, None)
        if hello.is_probe:
            return self._drop(name)
        self.online.add(name)
        ordered = carried & {outcome.withdrawal for outcome in outcomes if outcome.wipe}
        if behind := _is_behind(self._store, member):
            self._deploy(member, hello)
        has_followed = hello.handovers >= len(self._channel.codec.identity.handovers)
        if behind or not (has_followed and self._wipes.is_obeyed(member, ordered)):
            self.current.discard(name)
            self._chase(name)
        else:
            self.current.add(name)
            self._chased.pop(name, None)
            if self._orders_for(member) is not None:
                self._chase(name)
        return None

    def note_teaching(self, name: str, mark: bytes) -> None:
        if mark and mark != self._store.members[name].taught:
            with self._store.members.edit(name) as member:
                member.taught = mark

    def call(self, names: list[str]) -> None:
        """Doubt what is known of these devices until they answer."""
        for name in names:
            self.current.discard(name)
            self._chased.pop(name, None)
            self._chase(name)
            self._channel.send(name, messages.Ping())

    def lose(self, names: list[str]) -> None:
        self.online.difference_update(names)
        self.call(names)

    def doubt(self, names: Iterable[str], *, is_asked: bool = False) -> None:
        """They go offline unless they answer soon. A broker can withhold that answer anyway."""
        for name in self.online.intersection(names) - self._doubted.keys():
            self._doubted[name] = self._channel.link.now() + _DOUBT_SECONDS
            if not is_asked:
                self._channel.send(name, messages.Ping())

    def follow_policies(self) -> None:
        """Another process may have changed them. Whoever is away asks when it is back."""
        if (changes := self._store.policy_changes) != self._policies[0]:
            self._policies = changes, self._store.policies
            for name in sorted(self.online):
                member = self._store.members.get(name)
                if member and self._orders_for(member) is not None:
                    self._chase(name)
                    self._channel.send(name, messages.Ping())

    def upkeep(self) -> None:
        moment = self._caught_up = self._channel.link.now()
        for name, (backoff, end) in list(self._chased.items()):
            if moment > end:
                del self._chased[name]
                self.online.discard(name)
            elif backoff.due(moment):
                self._channel.send(name, messages.Ping())
        for name in [name for name, end in self._doubted.items() if moment > end]:
            self._drop(name)
        while self._heard_at and moment - next(iter(self._heard_at.values())) > _SILENCE_SECONDS:
            name, _ = self._heard_at.popitem(last=False)
            self.online.discard(name)
            self.current.discard(name)

    @property
    def _prover(self) -> Prover:
        if not self._latest_prover or self._latest_prover.release != self._store.release.entry:
            self._latest_prover = Prover(self._store)
        return self._latest_prover

    def _drop(self, name: str) -> None:
        self.online.discard(name)
        self.current.discard(name)
        self._chased.pop(name, None)
        self._doubted.pop(name, None)

    def _orders_for(self, member: Member) -> messages.Orders | None:
        """Unless it has them."""
        orders = self._policies[1].orders_for(member)
        return None if orders.digest == member.compliance.digest else orders

    def _note_labels(self, member: Member) -> None:
        orders, result = self._policies[1].orders_for(member), member.compliance
        if orders.labels and orders.digest == result.digest:
            done = "its owner refuses orders" if result.is_refused else "labelled"
            with self._store.editing_policies() as policies:
                for each in (each for each in policies.labellings if each.order in orders.labels):
                    each.outcome = result.failures.get(str(each.order.number), done)

    def _turn_away(self, name: str, hello: messages.Hello) -> None:
        """It gets no answer, and so goes on detecting with the model that it has."""
        self._drop(name)
        known = self._store.members[name]
        if (known.speaks, known.release) != (hello.speaks, hello.release):
            with self._store.members.edit(name) as member:
                member.speaks, member.release = hello.speaks, hello.release
            log.warning("%s has an old agent; upgrade it", name, extra={"device": name})

    def _chase(self, name: str) -> None:
        moment = self._channel.link.now()
        self._chased.setdefault(name, (Backoff(moment, 1, 30), moment + _CHASE_SECONDS))

    def _record(self, name: str, hello: messages.Hello) -> bool:
        """Unless a later one has been heard."""
        with self._store.database.transaction():
            member, classes = self._store.members[name], self._store.model.classes
            if hello.revision < member.revision:
                return False
            counts = [
                0 if index in classes.masked else count
                for index, count in enumerate(hello.counts[: len(classes.names)])
            ]
            heard = msgspec.structs.replace(
                member,
                revision=hello.revision,
                counts=[] if member.state == "removed" else counts,
                model=hello.model,
                receipt_serial=hello.receipt,
                release=hello.release,
                hindrance=hello.hindrance,
                speaks=hello.speaks,
                knows=hello.knows,
                handovers=hello.handovers,
                issued=list(member.issued),
                sampled=hello.sampled,
                vitals=hello.health and vitals.heard(hello.health, member.vitals),
                compliance=hello.compliance,
                offered=member.offered if hello.sampled == member.sampled else [],
            )
            if heard.taught and heard.taught not in hello.marks and heard.canaries:
                heard.lost_rows_in, heard.taught = heard.canaries[-1].version, b""
            moving.hear(self._store, heard, hello, may_tell=self._channel.link.outage is None)
            if hello.alerts is not None:
                forgotten = {classes.names[index] for index in classes.masked}
                kept = [count for count in hello.alerts if count.label not in forgotten]
                self._store.alerts.hear(name, [] if member.state == "removed" else kept)
            if hello.wipe:
                self._wipes.hear(heard, hello.wipe)
            heard.owes = [order.request for order in self._wipes.owed(heard, self._store.orders)]
            self._note_labels(heard)
            self._prover.hear(heard, hello.witnessed)
            if credentials.is_due(heard):
                credentials.certify(self._store, heard)
            recent = (
                member.last_seen and (now() - member.last_seen).total_seconds() < _SEEN_PRECISION
            )
            if heard != member or not recent:
                heard.last_seen = member.last_seen if hello.is_probe else now()
                self._store.members[name] = heard
        return True

    def _answer_stale(self, member: Member, hello: messages.Hello) -> None:
        """It may be a device that was restored from a copy, and has to learn how far it had got.

        Receipts wait for its next hello, which shows whether it still knows their withdrawals.
        """
        if member.pending is None and moving.is_at_old_broker(self._store, hello):
            with self._store.members.edit(member.name) as stored:  # so that it is answered there
                stored.pending = PendingCredentials(member.broker_user)
        outcomes = self._outcomes(member, set())
        self._send_standing(member, hello, [each for each in outcomes if not each.receipt])
        if any(outcome.receipt for outcome in outcomes):
            self._chase(member.name)

    def _send_standing(
        self,
        member: Member,
        hello: messages.Hello,
        outcomes: list[messages.Outcome],
        noted: Signed | None = None,
    ) -> None:
        renewed = (
            not member.pending and certificates.serial_of(member.certificate) != hello.certificate
        )
        orders = self._store.orders if member.owes else []
        is_deployed = member.state != "removed" and _is_behind(self._store, member)
        standing = messages.Standing(
            member.revision,
            member.state == "removed",
            outcomes,
            member.certificate if renewed else "",
            RELEASE,
            int(time.time()),
            acknowledgement(noted) if noted else b"",
            [o.selector for o in orders if o.request in member.owes][:_MOST_ORDERS],
            moving.order_for(self._store, member, hello),
            self._orders_for(member),
            None if is_deployed else self._prover.proof(member, hello.witnessed),
        )
        self._channel.send(member.name, standing)

    def _outcomes(self, member: Member, carried: set[str]) -> list[messages.Outcome]:
        """A withdrawal that it still carries is answered, whatever serial it has got to."""
        requests = (self._store.requests[number] for number in member.requests)
        return [
            messages.Outcome(
                *(r.number, r.state, r.withdrawal, r.activity, r.serial, r.receipt),
                wipe=bool(r.withdrawal and r.removal and not r.receipt),
            )
            for r in sorted(requests, key=lambda request: request.serial)
            if not r.receipt or r.serial > member.receipt_serial or r.withdrawal in carried
        ]

    def _deploy(self, member: Member, hello: messages.Hello) -> None:
        """Hellos that waited in line say nothing of whether the last sending has arrived."""
        model, last = self._store.model, self._deployed.get(member.name)
        again = (
            last if last and (last.version, last.agent) == (model.version, hello.agent) else None
        )
        if member.state == "removed" or (again and self._caught_up < again.at + again.pause):
            return
        pause = min(2 * again.pause, _LONGEST_DEPLOY_PAUSE) if again else 1.0
        self._deployed[member.name] = _Sending(
            model.version, hello.agent, self._channel.link.now(), pause
        )
        lacking = [part for digest, part in model.parts.items() if digest not in hello.parts]
        proof = self._prover.proof(member, hello.witnessed)
        self._channel.send(member.name, messages.Deploy(model.signed, lacking, proof))


def _carried(hello: messages.Hello) -> set[str]:
    found = set()
    for signed in hello.withdrawals:
        with suppress(Rejected):  # it is counted when it fails to become a request
            found.add(withdrawal_id(signed))
    return found


def _is_behind(store: Store, member: Member) -> bool:
    return member.model != (None if member.state == "removed" else store.release.entry.version)


def _refusal(member: Member, join: messages.Join) -> str:
    advice = f"ask the operator for a new one (`rescind enroll {member.name}"
    if member.invitation.used:
        # The same keys again: the admission was lost on its way.
        return "" if join.keys == member.keys else f"the ticket was used; {advice} --replace`)"
    if member.state in ("leaving", "removed"):
        return f"{member.name} was removed; ask the operator to enroll it under another name"
    if now() > member.invitation.expires:
        return f"the ticket has expired; {advice}{' --replace' if member.keys else ''}`)"
    return ""
