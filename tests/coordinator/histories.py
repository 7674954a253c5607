"""A plain account of who was given which rows and what was asked, held against the folders."""

import sqlite3
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from edge_sdk import verify
from edge_sdk.common.verification import canary_z
from edge_sdk.store import witness
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.receipts.selector import opening
from protocol.receipts.withdrawal import withdrawal_id
from tests.coordinator.probes import assert_ledger_adds_up, entries, operator
from tests.places import SERVER, holds_address, packed

LEAST_TRACE = 4  # the z from which a canary that is gone shows forgetting
HOSTS = [f"198.51.100.{number}" for number in range(10, 20)]


class Row(NamedTuple):
    numbers: bytes  # as every folder stores them
    protocol: str
    label: str


def rows_of(flows):
    columns = flows.numbers.astype("<f4"), flows.words[:, 0], flows.labels
    return [Row(numbers.tobytes(), *rest) for numbers, *rest in zip(*columns, strict=True)]


def host_of(row):
    return HOSTS[zlib.crc32(row.numbers) % len(HOSTS)]


def _time_of(row):
    """Unknown, from a board without a clock, right, or decades ahead."""
    return (0, 41, 1_709_553_600, 3_197_167_200)[zlib.adler32(row.numbers) % 4] * 10**6


def flows_of(rows):
    numbers, protocols, labels = zip(*rows, strict=True)
    numbers = np.frombuffer(b"".join(numbers), "<f4").reshape(len(labels), -1)
    places = np.array(
        [(_time_of(row), packed(host_of(row)), packed(SERVER)) for row in rows], object
    )
    return Flows(numbers, np.array(protocols, object)[:, None], np.array(labels, object), places)


def of_hosts(rows, hosts):
    return {row for row in rows if host_of(row) in hosts} if hosts else set()


def of_classes(rows, classes):
    return {row for row in rows if row.label in classes}


def lie_in(folder, rows):
    """Whether a sample of the rows is anywhere in the folder's bytes, free pages included."""
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return any(row.numbers in stored for row in sorted(rows)[:20])


@dataclass(eq=False)
class Disk:
    """One folder of a device. Re-imaging leaves it on a shelf, with all that it held."""

    name: str
    pseudonym: str
    folder: object
    given: set
    withdrawn: dict = field(default_factory=dict)  # rows by withdrawal; None stands for all
    lost: set = field(default_factory=set)  # when it was put back from a copy

    def rows(self, where="1"):
        with closing(sqlite3.connect(self.folder / "device.db")) as database:
            stored = {
                each for (each,) in database.execute(f"SELECT numbers FROM rows WHERE {where}")
            }
        found = {row for row in self.given if row.numbers in stored}
        assert len(found) == len(stored), f"{self.name} holds rows that it was not given"
        return found

    def named(self, withdrawal):
        return self.withdrawn[withdrawal] or self.given

    def all_withdrawn(self):
        return set().union(*map(self.named, self.withdrawn))


@dataclass
class Memory:
    """What the coordinator knows. A restore takes this back to the backup, and nothing else."""

    own: set
    disks: dict  # by name, the one whose key it has
    taught: dict = field(default_factory=dict)  # by source of a lineage, the rows that trained
    terms: dict = field(default_factory=dict)  # by request: "strict", "retrain", "compromised"
    own_sources: dict = field(default_factory=dict)  # by request: what its rows had shaped

    def copy(self):
        taught, terms = ({k: set(v) for k, v in d.items()} for d in (self.taught, self.terms))
        return Memory(set(self.own), dict(self.disks), taught, terms, dict(self.own_sources))


class Witness:
    """Is told of every action, and looks at the folders after each step of the service."""

    def __init__(self, fleet, memory, archive):
        self.fleet, self.memory, self.archive = fleet, memory, archive
        self.key = fleet.folder / "fleet" / "coordinator.pub"
        self.disks = list(memory.disks.values())
        self.asked_devices, self.asked_classes = set(), set()
        self.asked_hosts = set()
        self.asked_own = []  # sets of rows, each of a size of its own, by which a receipt names it
        self.models = [fleet.model]
        self.receipts = {}  # removals, by the bytes of their receipts
        self.recounter = None  # for a forest
        archive.mkdir()

    def look(self, *, restored=False):
        known = len(self.models), len(self.receipts)
        if self.fleet.model.version != self.models[-1].version:
            assert self.fleet.model.version > self.models[-1].version
            self.models.append(self.fleet.model)
            assert_ledger_adds_up(self.fleet)
        for request in self.fleet.store.requests.values():
            if request.receipt and request.receipt not in self.receipts:
                self._take_receipt(request, restored)
        self._no_row_went_unasked()
        if self.recounter:
            self.recounter.look(restored=restored)
        if known != (len(self.models), len(self.receipts)):
            for removal in self.receipts.values():
                self._stays_removed(removal)
            self._counts_no_removed_row()
        for name, device in self.fleet.devices.items():
            assert not witness.memory(device).alarms, f"{name} accuses an honest coordinator"

    def audit(self):
        """Today's forest is recomputed for each request that the log still has."""
        store, line = self.fleet.store, [each.entry for each in self.fleet.store.releases.values()]
        for request in store.requests.values() if store.release.entry.solve else ():
            if request.latest and request.latest.removal.after in line:
                folder = self.archive.with_name(f"audit-{request.number}-{store.model.version}")
                operator(self.fleet).export(request.number, folder, audit=True)
                assert verify(folder, self.key, recompute=True).assurance.recomputed

    def unanswered(self, disk):
        """The disk's withdrawals for which it holds neither a receipt nor a reason."""
        files = (disk.folder / "receipts").glob("*.json")
        consents = (verify(file, self.key).removal.request.consent for file in files)
        met = {withdrawal_id(consent.withdrawal) for consent in consents if consent}
        told = self.fleet.devices[disk.name].withdrawals
        return [
            name
            for name in disk.withdrawn
            if not (told[name].state == "deployed" and name in met)
            and not (told[name].state == "failed" and told[name].note)
        ]

    def still_held(self, disk, removal):
        """What the disk has yet to delete for this removal, in words."""
        file, asked = disk.folder / "model.rescind", removal.request
        model = Model.from_bytes(file.read_bytes(), self._public) if file.exists() else None
        if model and (model.version < removal.first_clean_model or self._removes(removal, disk)):
            return f"model {model.version}"
        if asked.scope == "class":
            doomed = of_classes(disk.given, asked.subjects)
        else:
            doomed = disk.given & self._device_rows(removal)
        if any(holds_address(disk.folder, host) for host in self._hosts(removal)):
            return "an address"
        return "rows" if disk.rows() & doomed or lie_in(disk.folder, doomed) else ""

    def _no_row_went_unasked(self):
        for disk in self.disks:
            kept = disk.given - disk.all_withdrawn() - of_classes(disk.given, self.asked_classes)
            kept -= of_hosts(kept, self.asked_hosts) | disk.lost
            training = disk.rows("withdrawal = ''")
            assert not training & disk.all_withdrawn(), f"withdrawn rows train on {disk.name}"
            if disk.name not in self.asked_devices:
                assert not (lost := len(kept - training)), f"{disk.name} lost {lost} rows"
        own = self.memory.own
        kept = own.difference(*self.asked_own, of_classes(own, self.asked_classes))
        kept -= of_hosts(kept, self.asked_hosts)
        assert not (lost := len(kept - self._own_rows())), f"the coordinator lost {lost} rows"
        assert self._masked(self.fleet.model) <= self.asked_classes

    def _take_receipt(self, request, restored):
        """The devices have not moved since it was signed, for they act only while it waits."""
        file = self.archive / f"{len(self.receipts)}.json"
        file.write_bytes(request.receipt)
        removal = self.receipts[request.receipt] = verify(file, self.key).removal
        assert (self.key.parent / f"receipts/request-{request.number}.json").exists()
        self._was_asked(removal)
        self._meets_its_terms(removal)
        self._shows_only_by_the_rule(removal)
        if not restored:  # a restore's models come and go unseen
            self._names_the_models(removal, file)
        for disk in self.disks:
            if disk.name in self.memory.disks and disk.pseudonym not in removal.unconfirmed:
                held = self.still_held(disk, removal)
                assert not held, f"receipt {request.number} omits {disk.name}, which holds {held}"

    def _was_asked(self, removal):
        asked = removal.request
        assert removal.masked == (asked.subjects if asked.scope == "class" else [])
        if asked.consent:
            disk, name = self._withdrawal(removal)
            scope = "rows" if disk.withdrawn[name] else "device"
            assert (asked.subjects, asked.scope) == ([disk.pseudonym], scope)
        elif asked.order:
            assert len(self._hosts(removal)) == 1
        elif asked.of_devices:
            named = {disk.name for disk in self.disks if disk.pseudonym in asked.subjects}
            assert asked.scope == "device"
            assert named <= self.asked_devices
        elif asked.scope == "class":
            assert set(asked.subjects) <= self.asked_classes

    def _meets_its_terms(self, removal):
        number, exact = removal.request.number, removal.strength == "exact"
        terms = self.memory.terms.get(number, ())
        assert exact or "retrain" not in terms
        assert exact or removal.forgetting_shown or not removal.is_complete or "strict" not in terms
        assert not (removal.erased and removal.erased.awaited and "strict" in terms)
        assert removal.request.compromised or "compromised" not in terms
        assert self.fleet.store.ledger.lineage.isdisjoint(self.memory.own_sources.get(number, ()))

    def _shows_only_by_the_rule(self, removal):
        required = {check.name: check.verdict for check in removal.checks if check.required}
        assert "failed" not in required.values()
        if removal.forgetting_shown:
            assert removal.is_complete
            assert removal.strength != "suppressed"
            assert {verdict for name, verdict in required.items() if name != "utility"} == {
                "passed"
            }
            traced = [test for test in removal.canaries if test.before >= LEAST_TRACE]
            assert removal.strength == "exact" or traced
            assert removal.strength == "exact" or all(t.after <= t.before / 2 for t in traced)

    def _names_the_models(self, removal, file):
        place = [model.version for model in self.models].index(removal.after.version)
        before, after = self.models[place - 1 : place + 1]
        assert (removal.before.version, removal.before.digest) == (before.version, before.digest)
        assert removal.after.digest == after.digest
        (cleaned := self.archive.with_name("cleaned.rescind")).write_bytes(after.to_bytes())
        assert verify(file, self.key, cleaned).forgetting_shown == removal.forgetting_shown
        for test in (test for test in removal.canaries if not test.model):
            assert abs(canary_z(before, test.canary, test.live) - test.before) < 0.05
        if removal.method == "discard":
            assert np.array_equal(before.weights, after.weights)

    def _stays_removed(self, removal):
        """True from the signing on, whatever is trained or restored later."""
        asked, store, exact = removal.request, self.fleet.store, removal.strength == "exact"
        number, lineage, names = asked.number, store.ledger.lineage, store.model.classes.names
        if asked.scope == "device":
            booked = {*entries(store.database), *self._statistics()}
            assert booked.isdisjoint(asked.subjects), f"request {number} left a ledger entry"
        if asked.of_devices and exact and not (removal.erased and removal.erased.earlier_traces):
            rows = self._device_rows(removal)
            shaped = [s for s in lineage if rows & self.memory.taught.get(s, set())]
            assert not shaped, f"request {number} is called exact, but {shaped} is in the model"
        if asked.scope == "class":
            (name,) = asked.subjects
            assert name in self._masked(store.model), f"{name} is back"
            assert not exact or f"class/{names.index(name)}" not in lineage
            self._left_the_coordinator(of_classes(self.memory.own, [name]), number)
        for host in self._hosts(removal):
            assert not holds_address(self.key.parent, host), f"{host} is in the folder"
        if asked.scope == "own":
            (rows,) = [each for each in self.asked_own if len(each) == len(asked.rows) // 8] or [()]
            assert asked.subjects == [f"{len(rows)} rows"]
            self._left_the_coordinator(rows, number)

    def _counts_no_removed_row(self):
        """For a forest: no leaf has more rows of a class than a device may still count."""
        removed = set().union(*map(self._device_rows, self.receipts.values()))
        encoder, names = self.fleet.model.encoder, self.fleet.model.classes.names
        forgotten = {name for removal in self.receipts.values() for name in removal.masked}
        for owner, owned in self._statistics().items():
            if disks := [disk for disk in self.disks if disk.pseudonym == owner]:
                rows = set().union(*(disk.given for disk in disks)) - removed
                rows = list(rows - of_classes(rows, forgotten))
                leaves = encoder.encode(flows_of(rows)).astype(int).tolist() if rows else []
                allowed = Counter(
                    (row.label, leaf) for row, own in zip(rows, leaves, strict=True) for leaf in own
                )
                statistics = owned.packed.unpack()
                cells = np.stack([*statistics.places(encoder.leaves), statistics.counts])
                for label, leaf, _, count in cells[:, cells[1] == cells[2]].T.tolist():
                    assert count <= allowed[names[label], leaf], f"{disks[0].name} counts too many"

    def _left_the_coordinator(self, rows, number):
        assert not lie_in(self.key.parent, rows), f"the rows of request {number} are in the folder"

    def _hosts(self, removal):
        order = removal.request.order
        opened = order and order.opened(opening(self.fleet.store.config.secret, order.salt))
        return set(filter(opened.covers, self.asked_hosts)) if opened else set()

    def _device_rows(self, removal):
        if hosts := self._hosts(removal):
            claimed = (d for d in self.disks if d.pseudonym not in removal.erased.awaited)
            return set().union(*(of_hosts(disk.given, hosts) for disk in claimed))
        if removal.request.scope == "rows":
            disk, name = self._withdrawal(removal)
            return disk.named(name)
        return set().union(*(disk.given for disk in self.disks if self._removes(removal, disk)))

    def _removes(self, removal, disk):
        return removal.request.scope == "device" and disk.pseudonym in removal.request.subjects

    def _withdrawal(self, removal):
        name = withdrawal_id(removal.request.consent.withdrawal)
        (disk,) = (disk for disk in self.disks if name in disk.withdrawn)
        return disk, name

    def _own_rows(self):
        stored = own_numbers(self.fleet)
        return {row for row in self.memory.own if row.numbers in stored}

    def _statistics(self):
        ledger = self.fleet.store.ledger
        return ledger.statistics(ledger.draft())

    @property
    def _public(self):
        return self.fleet.store.key

    @staticmethod
    def _masked(model):
        return {model.classes.names[index] for index in model.classes.masked}


def own_numbers(fleet):
    parts = (fleet.store.own_rows[part].flows.numbers for part in ("seed", "validation"))
    return {numbers.tobytes() for part in parts for numbers in part}
