"""What each device has signed for having deleted. Every claim of a wipe rests on this."""

from collections.abc import Collection
from functools import cached_property

from coordinator.store.folder import Store
from coordinator.store.records import (
    Installation,
    Member,
    MemberInBrief,
    Order,
    Request,
    installations_key,
)
from protocol.crypto.keys import Signed
from protocol.receipts.selector import Found, Selector
from protocol.receipts.statement import Removal
from protocol.receipts.withdrawal import Confirmation, Confirmations, Wipe, confirms


class Wipes:
    def __init__(self, store: Store) -> None:
        self._store, self._records = store, store.installations

    def installations(self, member: Member | MemberInBrief) -> list[Installation]:
        """The present one is the last."""
        return self._records.get(installations_key(member.name)) or []

    def begin(self, member: Member, key: bytes) -> None:
        """Before the member's record takes the new key."""
        earlier = [each for each in self.installations(member) if each.key != key]
        self._records[installations_key(member.name)] = [*earlier, Installation(key)]

    def hear(self, member: Member, statement: Signed) -> None:
        *earlier, last = self.installations(member)
        if statement != last.statement:
            wipe = Wipe.verify(statement, last.key, self._store.config.fleet.id)
            present = Installation(last.key, wipe, statement)
            self._records[installations_key(member.name)] = [*earlier, present]

    def is_obeyed(self, member: Member, ordered: Collection[str]) -> bool:
        """Whether no more is to be expected of it on these withdrawals, or on its removal."""
        present = self.installations(member)[-1]
        if present.wipe.removed:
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

    def found(self, member: Member, order: Selector) -> Found | None:
        """By the search of its present disk, if it has signed for one."""
        wipes = (each.wipe for each in self.installations(member)[-1:])
        return next((w.erasures.get(order.id, Found()) for w in wipes if w.has_erased(order)), None)

    def unconfirmed(self, removals: list[Removal]) -> list[list[str]]:
        """For each removal, the pseudonyms of the devices that may still hold something of it."""
        members = self._store.members_in_brief.values()
        stored = self._records.under(installations_key(""))
        known = {member.pseudonym: _by_key(stored.get(member.name, [])) for member in members}
        return [
            [name for name, wipes in known.items() if wipes and not confirms(wipes, name, removal)]
            for removal in removals
        ]

    def confirmations(self, removal: Removal) -> Confirmations:
        """The statements of the removal's subjects, and of those that its receipt lists."""
        (outstanding,), devices = self.unconfirmed([removal]), {}
        askers = removal.request.subjects if removal.request.consent else []
        wanted = {*removal.unconfirmed, *removal.affected, *askers} - {*outstanding}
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
            return f"the erasure of request {member.owes[0]}"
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
        return sorted(removals, key=lambda removal: removal.first_clean_model)[-1:]

    def _requests(self, member: Member) -> list[Request]:
        return list(filter(None, map(self._store.requests.get, member.requests)))


def _by_key(installations: list[Installation]) -> dict[bytes, Wipe]:
    return {each.key: each.wipe for each in installations}
