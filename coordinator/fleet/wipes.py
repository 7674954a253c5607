"""What each device has signed for having deleted. Every claim of a wipe rests on this."""

from collections.abc import Collection
from functools import cached_property

from msgspec import Struct

from coordinator.store.folder import Store
from coordinator.store.records import Member, Order, Request
from edge_sdk.common.storage.database import Records
from protocol.crypto.keys import Signed
from protocol.receipts.statement import Removal
from protocol.receipts.withdrawal import Confirmation, Confirmations, Wipe, confirms


class Installation(Struct, frozen=True):
    """One folder of a device. Re-imaging starts another, and wipes nothing of the last."""

    key: bytes
    wipe: Wipe = Wipe()
    statement: Signed | None = None  # without one, `wipe` is what its hellos prove
    lost: list[str] = []  # withdrawals that it no longer knew before it had their receipts


class Wipes:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._records = Records(store.database, "meta", list[Installation])

    def installations(self, member: Member) -> list[Installation]:
        """The present one is the last."""
        if recorded := self._records.get(_key(member)):
            return recorded
        joined = member.keys or member.last_seen  # under release 0.1.0, and not heard since
        return [self._inferred(member, carried=(), lost=())] if joined else []

    def begin(self, member: Member, key: bytes) -> None:
        """Before the member's record takes the new key."""
        earlier = [each for each in self.installations(member) if each.key != key]
        self._records[_key(member)] = [*earlier, Installation(key)]

    def hear(
        self, before: Member, member: Member, statement: Signed | None, carried: Collection[str]
    ) -> None:
        """Take in a hello, which carried these withdrawals and changed `before` to `member`."""
        *earlier, last = self.installations(before)
        # A folder that was put back from a copy takes a receipt without deleting its rows.
        awaited = {r.withdrawal for r in self._requests(member) if not _holds(member, r)}
        lost = sorted({*last.lost, *awaited} - {*carried, ""})
        went_on = last.wipe.model == member.model and before.receipt_serial <= member.receipt_serial
        if statement:
            wipe = Wipe.verify(statement, last.key, self._store.config.fleet.id)
            present = Installation(last.key, wipe, statement, lost)
        elif last.statement and went_on:
            present = Installation(last.key, last.wipe, last.statement, lost)
        else:
            present = self._inferred(member, carried, lost)
        if self._records.get(_key(member)) != [*earlier, present]:
            self._records[_key(member)] = [*earlier, present]

    def is_obeyed(self, member: Member, ordered: Collection[str]) -> bool:
        """Whether no more is to be expected of it on these withdrawals, or on its removal."""
        present = self.installations(member)[-1]
        if not present.statement or present.wipe.removed:
            return True
        is_done = not member.owes and {*ordered} <= {*present.wipe.withdrawals}
        return member.state != "removed" and is_done

    def owed(self, member: Member, orders: list[Order]) -> list[Order]:
        """The erasures that its present disk has not signed for."""
        if not orders or member.state == "removed":
            return []
        present = [each.wipe for each in self.installations(member)[-1:]]
        covering = (order for order in orders if order.covers(member))
        return [o for o in covering if not all(wipe.has_erased(o.selector) for wipe in present)]

    def unconfirmed(self, removals: list[Removal]) -> list[list[str]]:
        """For each removal, the pseudonyms of the devices that may still hold something of it."""
        known = {m.pseudonym: _by_key(self.installations(m)) for m in self._store.members.values()}
        return [
            [name for name, wipes in known.items() if wipes and not confirms(wipes, name, removal)]
            for removal in removals
        ]

    def confirmations(self, removal: Removal) -> Confirmations:
        """The statements of the removal's subjects, and of those that its receipt lists."""
        (outstanding,), devices = self.unconfirmed([removal]), {}
        wanted = {*removal.unconfirmed, *removal.affected} - {*outstanding}
        for member in self._store.members.values():
            found = self.installations(member) if member.pseudonym in wanted else []
            signed = [Confirmation(each.key, each.statement) for each in found if each.statement]
            if signed and len(signed) == len(found):
                devices[member.pseudonym] = signed
        return Confirmations(removal.request.commitment(), devices, outstanding)

    def awaited(self, member: Member) -> str:
        """What it has yet to confirm, in words. Empty if nothing."""
        if not (installations := self.installations(member)):
            return ""
        *earlier, present = installations
        if member.state == "removed" and not present.wipe.removed:
            return "the wipe of its rows and model"
        if member.owes:
            advice = "" if present.statement else ", for which its agent needs an upgrade"
            return f"the erasure of request {member.owes[0]}{advice}"
        if not present.wipe.holds_nothing_before(self._store.release.entry.version):
            return "the latest model"
        wipes = _by_key(installations)
        removals = [r.removal for r in self._requests(member) if r.removal]
        for removal in removals + (self._latest_removal if earlier else []):
            if not confirms(wipes, member.pseudonym, removal):
                where = ", on the disk that it had before it was re-imaged" if earlier else ""
                return f"the wipe for request {removal.request.number}{where}"
        return ""

    @cached_property
    def _latest_removal(self) -> list[Removal]:
        removals = (r.removal for r in self._store.requests.values() if r.removal)
        return sorted(removals, key=lambda removal: removal.after.version)[-1:]

    def _inferred(
        self, member: Member, carried: Collection[str], lost: Collection[str]
    ) -> Installation:
        """An agent of release 0.1.0 signs no statement.

        It deletes older models and masked classes before it holds a model, and withdrawn rows,
        or everything, before it holds the receipt. Its hello proves that much and no more.
        """
        held = [request for request in self._requests(member) if _holds(member, request)]
        gone = {request.withdrawal for request in held} - {*carried, *lost, ""}
        removed = member.model is None and any(r.asked.scope == "device" for r in held)
        key = member.keys.signing if member.keys else b""
        return Installation(key, Wipe(member.model, sorted(gone), removed), None, sorted(lost))

    def _requests(self, member: Member) -> list[Request]:
        return [self._store.requests[number] for number in member.requests]


def _key(member: Member) -> str:
    return f"wipes/{member.name}"


def _holds(member: Member, request: Request) -> bool:
    return bool(request.receipt) and request.serial <= member.receipt_serial


def _by_key(installations: list[Installation]) -> dict[bytes, Wipe]:
    return {each.key: each.wipe for each in installations}
