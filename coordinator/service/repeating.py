"""Make a removal again, on a folder that was restored from before it."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from coordinator.fleet.enrolment import issue_canary
from coordinator.models import family_of
from coordinator.requests import own_rows
from coordinator.requests.intake import Intake
from coordinator.service.amendments import release_wider
from coordinator.service.loop import Service
from coordinator.store.folder import Store
from coordinator.store.own_rows import ALL_PARTS, digests, split_digests
from coordinator.store.records import Member, Request, class_source, sources_of
from coordinator.unlearning.discard import DISCARD
from protocol.errors import Unmet
from protocol.receipts.selector import Found, Selector, opening
from protocol.receipts.statement import Erased, Removal

_SPARE_CLASS = "Unclassified"


def subjects(store: Store, removal: Removal) -> list[Member]:
    """Less the devices that were enrolled after the backup."""
    named = set(removal.affected)
    return [member for member in store.members.values() if member.pseudonym in named]


class RepeatIntake(Intake):
    """No device is there to help, and no removal is repeated more weakly than it was made."""

    def repeat(self, removal: Removal, service: Service) -> None:
        store = self.store
        with store.database.transaction():
            number = self._file_again(removal)
        if number is None:
            return
        with _stand_in_row(store):
            while not (request := store.requests[number]).ended:
                service.pipeline.advance([request])
        if not request.receipt:
            raise Unmet(
                f"request {removal.request.number} cannot be repeated ({request.activity}), "
                "so nothing was restored"
            )

    def _file_again(self, removal: Removal) -> int | None:
        """None if the folder holds nothing of what was removed."""
        if removal.request.scope == "own":
            return self._own_again(removal)
        if removal.request.scope == "class":
            return self._class_again(removal)
        if removal.erased and (order := removal.request.order):
            return self._erasure_again(removal, order, removal.erased)
        if removal.erased and not removal.erased.affected:
            return None
        return self._devices_again(removal)

    def _erasure_again(self, removal: Removal, order: Selector, erased: Erased) -> int:
        """The devices have searched already, and the receipt says which of them found anything."""
        store, asked = self.store, removal.request
        order = order.opened(opening(store.config.secret, order.salt))
        own = Found() if asked.subjects else own_rows.erase(store, order, whatever_is_left=True)
        members = subjects(store, removal)
        sources = self._all_sources(members)
        if own.flows or erased.own.flows:  # which a backup may lack, but not what they shaped
            sources += sorted(store.ledger.lineage.intersection(self._own_sources()))
        for member in (member for member in members if member.state == "active"):
            issue_canary(store, member, self.entropy)
        request = Request(
            self._asked_again(asked, asked.subjects),
            [m.name for m in members],
            sources,
            [],
            repeats=asked.number,
        )
        plan = self._plan_for(request, "auto") if sources else [DISCARD.name]
        request.plan = plan[-1:] if self._falls_short(removal, sources) else plan
        unsearched = erased.found.unsearched - erased.own.unsearched + own.unsearched
        request.erased = replace(
            erased,
            found=replace(erased.found, unsearched=unsearched),
            own=replace(erased.own, unsearched=own.unsearched),
        )
        away = (m for m in store.members.values() if m.pseudonym in erased.outstanding)
        request.awaited = [member.name for member in away]
        store.add_order(request)
        return self._file(request, members)

    def _own_again(self, removal: Removal) -> int | None:
        store, asked = self.store, removal.request
        doomed = split_digests(asked.rows)
        held = (digests(store.own_rows[part].flows, store.config.secret) for part in ALL_PARTS)
        # A backup from while the request was open lacks the rows, but not what they shaped.
        if store.own_source in store.ledger.base.lineage and all(map(doomed.isdisjoint, held)):
            return None
        return self.forget_own(asked.rows, repeats=asked.number)

    def _class_again(self, removal: Removal) -> int | None:
        store, (name,) = self.store, removal.request.subjects
        classes = store.model.classes
        if name not in classes.names:
            # Added after the backup. Devices wipe its rows once a model says that it is forgotten.
            release_wider(store, name, forgotten=True)
            return None
        index = classes.names.index(name)
        sources = [class_source(index)]
        if index in classes.masked and not self._falls_short(removal, sources):
            return None
        if classes.live == [index]:  # all that the fleet went on with came after the backup
            release_wider(store, _SPARE_CLASS, benign=bool(classes.benign))
        return self._file_repeat(removal, [name], sources, [], exactly=True)

    def _devices_again(self, removal: Removal) -> int | None:
        store, asked = self.store, removal.request
        members, sources = list[Member](), list[str]()
        for member in subjects(store, removal):
            if member.state == "removed":
                left = sorted(s for s in store.ledger.lineage if member.is_source(s))
                if not self._falls_short(removal, left):
                    continue
                sources += left
            else:
                sources += sources_of([member])
                if asked.scope == "rows":
                    issue_canary(store, member, self.entropy)
                else:
                    member.state = "leaving"
            member.revoked |= asked.compromised
            members.append(member)
        if not members:
            return None
        exactly = self._falls_short(removal, sources)
        return self._file_repeat(
            removal, [m.name for m in members], sources, members, exactly=exactly
        )

    def _falls_short(self, removal: Removal, sources: list[str]) -> bool:
        """The receipt says that nothing of the data is left, and here it has shaped the model."""
        return removal.strength == "exact" and not self.store.ledger.lineage.isdisjoint(sources)

    def _file_repeat(
        self,
        removal: Removal,
        names: list[str],
        sources: list[str],
        members: list[Member],
        *,
        exactly: bool,
    ) -> int:
        asked = removal.request
        plan = self._plan(asked.scope, "auto")
        if exactly:  # every plan ends with an exact method
            plan = plan[-1:]
        again = self._asked_again(asked, [member.pseudonym for member in members] or names)
        again = replace(again, compromised=asked.compromised)
        request = Request(again, names, sources, plan, repeats=asked.number, erased=removal.erased)
        return self._file(request, members)


@contextmanager
def _stand_in_row(store: Store) -> Iterator[None]:
    seed, classes = store.own_rows["seed"], store.model.classes.masking(store.excluded_classes())
    if stand_in := family_of(store.network).stand_in(seed, classes):
        store.own_rows["seed"] = stand_in
    yield
    if stand_in:
        store.own_rows["seed"] = seed.without(classes.masked)
