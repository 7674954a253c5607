"""Hold a forest's ledger and weights against rows that are counted afresh."""

import numpy as np

from coordinator.models.forest import solving
from coordinator.models.forest.collecting import own_statistics
from coordinator.store.ledger import HOUSE, Draft
from coordinator.store.own_rows import OwnRows
from protocol.model.statistics import Statistics
from tests.coordinator.histories import flows_of, of_classes

TRAINING = "withdrawal = '' AND NOT held_out"


def counted(flows, model):
    rows, names = OwnRows.of(flows, model.classes.names), model.classes.names
    return own_statistics(rows, model.encoder, len(names), "")


def assert_solved_from(fleet, parts):
    """The model in service is bit for bit what these owners' statistics give."""
    model, base = fleet.model, fleet.store.ledger.base
    classes = model.classes.masking(fleet.store.excluded_classes())
    totals = Statistics.total(Statistics.nothing(len(classes.names)), (p.weighted() for p in parts))
    solving.solve_from(totals, draft := Draft.from_base(base), base, classes)
    assert draft.weights.astype(np.float16).tobytes() == model.weights.astype(np.float16).tobytes()


class Recounter:
    """Knows which rows each owner's counts stand for, and what a removal may do to them."""

    def __init__(self, fleet, witness):
        self.fleet, self.witness = fleet, witness
        self.offered = {}  # by owner, each set of rows that the ledger may hold
        self.held, self.version = {}, None
        self.recounts_checked = 0

    def offer(self, owner, rows):
        if rows not in (sets := self.offered.setdefault(owner, [])):
            sets.append(rows)

    def look(self, *, restored=False):
        store = self.fleet.store
        self.offer(HOUSE, self._seed_rows())
        if store.model.version == self.version:
            return
        self.version, stored = store.model.version, store.ledger.statistics(store.ledger.draft())
        is_removal = store.release.cause.startswith("request") and not restored
        if is_removal:
            self.held = self._less_what_was_removed(stored)
            assert self.held.keys() == stored.keys()
            assert all(self._gives(self.held[owner], owned) for owner, owned in stored.items())
            paused = {member.pseudonym for member in store.members.values() if member.paused}
            assert_solved_from(self.fleet, [stored[owner] for owner in stored.keys() - paused])
        else:
            self.held = {owner: self._rows_behind(owned) for owner, owned in stored.items()}
        for owner, rows in self.held.items():
            self.offer(owner, rows)

    def _less_what_was_removed(self, stored):
        store, held = self.fleet.store, dict(self.held)
        served = [r for r in store.requests.values() if r.removal]
        names = store.model.classes.names
        for request in (r for r in served if r.removal.after.version == store.model.version):
            held = {o: rows - of_classes(rows, request.removal.masked) for o, rows in held.items()}
            barred = [names[index] for index in store.excluded_classes()]
            if HOUSE in held and any(source.startswith("own/") for source in request.sources):
                held[HOUSE] = (held[HOUSE] & self._seed_rows()) - of_classes(held[HOUSE], barred)
            for member in map(store.member, request.subjects if request.asked.of_devices else []):
                if (rows := held.get(member.pseudonym)) and rows == self.held[member.pseudonym]:
                    held[member.pseudonym] = self._left_of(member, rows, stored, barred)
        return {owner: rows for owner, rows in held.items() if rows}

    def _left_of(self, member, rows, stored, barred):
        disk = self.witness.memory.disks[member.name]
        if member.pseudonym in stored:
            if self._gives(rows, stored[member.pseudonym]):  # an earlier recount left them out
                return rows
            self.recounts_checked += 1
        elif member.state != "active" or member.name in self.fleet.store.left_out:
            return set()
        return (rows & disk.rows(TRAINING)) - of_classes(rows, barred)

    def _rows_behind(self, owned):
        names = self.fleet.model.classes.names
        absent = [name for name, rows in zip(names, owned.packed.rows, strict=True) if not rows]
        for rows in reversed(self.offered[owned.owner]):
            for some in (rows, rows & self._seed_rows()):  # a restore removes own rows unseen
                some = {row for row in some if row.label in names and row.label not in absent}
                if self._gives(some, owned):
                    return some
        raise AssertionError(f"no rows that {owned.owner} ever offered give its counts")

    def _gives(self, rows, owned):
        return len(rows) == sum(owned.packed.rows) and (
            counted(flows_of(list(rows)), self.fleet.model).packed.digest() == owned.packed.digest()
        )

    def _seed_rows(self):
        stored = {each.tobytes() for each in self.fleet.store.own_rows["seed"].flows.numbers}
        return {row for row in self.witness.memory.own if row.numbers in stored}
