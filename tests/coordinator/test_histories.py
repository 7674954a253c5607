"""Random histories of a fleet. Every request ends, no row goes unasked, and receipts are true.

RESCIND_HISTORIES=100 runs that many of each kind, adds classes to the network too, and shortens
a history that fails. Give pytest `--timeout 0` with it.
"""

import itertools
import os
import random
import shutil
import sys
import time
from contextlib import ExitStack, closing, suppress
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from benchmarks.simulator import Simulator
from coordinator import Coordinator, RescindError
from coordinator.demo.datasets import synthetic_dataset
from coordinator.service.loop import Service
from coordinator.store.folder import Store
from coordinator.unlearning.arfu.method import arfu
from coordinator.unlearning.registry import METHODS
from edge_sdk import Device
from edge_sdk.agent.worker import Worker
from edge_sdk.common.readers.flows import Batch
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DeviceStore
from protocol.errors import WrongState
from protocol.transport.memory import Faults
from protocol.wire.topics import COORDINATOR
from tests.coordinator.histories import (
    HOSTS,
    Disk,
    Memory,
    Witness,
    flows_of,
    host_of,
    own_numbers,
    rows_of,
)
from tests.coordinator.probes import HASTY, forest_fleet
from tests.coordinator.recounts import TRAINING, Recounter
from tests.places import records
from tests.support import OWN_ROWS, SPLIT

HISTORIES = int(os.environ.get("RESCIND_HISTORIES", "0"))
QUICK_METHODS = METHODS | {"arfu": arfu(HASTY)}
FRESH_ROWS = rows_of(synthetic_dataset(12_000, seed=7).flows)
NEW_CLASSES = ["Novel", "Rare"]
SKEWS = (0, 1000 - time.time(), 3 * 3600, 3650 * 86_400)  # of the gateways' clocks
SETTLE = 200  # steps of the service, within which all work must be done

devices = st.integers(0, 4)  # an index, so that what is drawn never depends on the fleet's state
classes = st.sampled_from(["Scan", "Botnet", *NEW_CLASSES, "Flood", "Benign"])
seldom = st.sampled_from([False, False, False, True])
steps = st.sampled_from([SETTLE, 0, 0, 1, 2, 3, 4, SETTLE])


class Killed(BaseException):
    pass


class Fleet(Simulator):
    skew = 0.0  # of the clock of whoever is acting

    def start(self, name, worker=Worker):
        super().start(name, worker)
        step, skew = self.agents[name].step, SKEWS[int(name[1:]) % len(SKEWS)]

        def act(*arguments):
            with patch.object(self, "skew", skew):
                return step(*arguments)

        self.agents[name].channel.link.actor = act

    def halt(self):
        self._link.close()
        self.store.database.close()

    def reopen(self):
        """A new coordinator on the folder, while the agents run on."""
        self.store = Store(self.folder / "fleet")
        self._link = self.broker.connect(self._topics.inbox(COORDINATOR))
        self.service = Service(self.store, self._link, entropy=self._entropy, methods=QUICK_METHODS)
        self._link.actor = self.service.dispatcher.pump


class History(RuleBasedStateMachine):
    """Most rules end with `then` steps of the service, so the next finds work half done."""

    def __init__(self, template, given, root):
        super().__init__()
        self.root, self.stack = root, ExitStack()
        self.fresh, self.backups, self.hours = iter(FRESH_ROWS), [], 0
        self.stack.callback(shutil.rmtree, root)
        self.fleet = fleet = Fleet.copy_of(template, root / "live", 1, methods=QUICK_METHODS)
        self.stack.callback(fleet.close)
        self._seed_secrets_and_clock()
        self.operator = Coordinator(fleet.folder / "fleet")
        self.is_forest = bool(fleet.model.encoder.forest)
        stored = own_numbers(fleet)
        memory = Memory({row for row in rows_of(OWN_ROWS) if row.numbers in stored}, {})
        self.witness, self.disks = Witness(fleet, memory, root / "receipts"), {}
        if self.is_forest:
            self.witness.recounter = Recounter(fleet, self.witness)
        for name, flows in zip(list(fleet.devices), given, strict=True):
            fleet.add(name, flows_of(rows_of(flows)))  # which supplies their addresses
            self._install(name, rows_of(flows))
            memory.taught[fleet.store.members[name].source] = set(rows_of(flows))
            self._offer(self.disks[name])
        fleet.service.idle(1)
        self.back_up()

    # The operator's requests

    @rule(
        which=st.lists(devices, min_size=1, max_size=2),
        method=st.sampled_from(["auto", "auto", "retrain", "feddam"]),
        strict=seldom,
        compromised=seldom,
        then=steps,
    )
    def forget_devices(self, which, method, strict, compromised, then):
        names = sorted({self._disk(index).name for index in which})
        method = "auto" if self.is_forest or (compromised and method == "feddam") else method
        active = {device.name for device in self.operator.devices() if device.state == "active"}
        self._forget(
            active.issuperset(names), method, devices=names, strict=strict, compromised=compromised
        )
        self.work(then)

    @rule(name=classes, retrain=seldom, strict=seldom, then=steps)
    def forget_class(self, name, retrain, strict, then):
        method = "retrain" if retrain and not self.is_forest else "auto"
        self._forget(False, method, label=name, strict=strict)
        self.work(then)

    @rule(host=st.sampled_from(HOSTS), strict=seldom, then=steps)
    def erase(self, host, strict, then):
        with suppress(WrongState):  # nothing is left that has an address, or too few own rows
            number = self.operator.erase([host], strict=strict, wait=False).number
            self.witness.asked_hosts.add(host)
            self.witness.memory.terms[number] = {"strict"} if strict else set()
        self.work(then)

    @rule(then=steps)
    def remove_own_rows(self, then):
        memory, asked, stored = self.witness.memory, self.witness.asked_own, own_numbers(self.fleet)
        rows = sorted(row for row in memory.own if row.numbers in stored)[: 5 + len(asked)]
        shaped = {source for source in self.fleet.store.ledger.lineage if source.startswith("own/")}
        number = self.operator.remove_rows(_records(rows), wait=False).number
        asked.append(set(rows))
        memory.own_sources[number] = shaped
        self.work(then)

    @rule(which=st.integers(0, 5), by_retry=st.booleans(), then=steps)
    def ask_for_more(self, which, by_retry, then):
        """Of a request that is open, has failed, or was met approximately."""
        requests = self.operator.requests()
        weak = [r for r in requests if not r.removal or r.removal.strength != "exact"]
        if not weak:
            return
        request = weak[-1 - which % len(weak)]
        if request.state == "failed" and by_retry:
            self.operator.retry(request.number, wait=False)
        elif request.removal and (by_retry or request.scope == "rows"):
            if self.fleet.store.requests[request.number].sources:  # or a restore has repeated it
                again = self.operator.retry(request.number, method="retrain", wait=False)
                self.witness.memory.terms[again.number] = {"retrain"}
        elif request.scope == "device":
            self._forget(False, "auto", devices=request.subjects, strict=True)
        elif request.scope == "class":
            self._forget(False, "auto", label=request.subjects[0], strict=True)
        self.work(then)

    # The devices' requests

    @rule(which=devices, portions=st.integers(0, 3), leave=seldom, offline=seldom, then=steps)
    def withdraw(self, which, portions, leave, offline, then):
        """Some portions of rows one by one, and then perhaps the whole device."""
        disk = self._disk(which)
        if offline and disk.name in self.fleet.agents:
            self.fleet.stop(disk.name)
        store = self.fleet.devices[disk.name]
        for _ in range(portions):
            rows = sorted(disk.rows() - disk.all_withdrawn())[:25]
            if rows and len(store.open_withdrawals()) < withdrawing.MOST_OPEN:
                batch = Batch("a history", flows_of(rows), list(range(len(rows))))
                disk.withdrawn[withdrawing.withdraw_rows(store, [batch])] = set(rows)
        if (leave or not portions) and not store.state.removed:
            disk.withdrawn[withdrawing.withdraw_device(store)] = None
            self.witness.asked_devices.add(disk.name)
        self.work(then)

    # Rows, classes and training

    @rule(which=devices, label=st.sampled_from([None, *NEW_CLASSES]))
    def add_rows(self, which, label):
        """Rows that it has withdrawn are offered again, and must stay out."""
        disk, rows = self._disk(which), self._take(40, label)
        with suppress(RescindError):  # it has left, or lacks the class
            Device(disk.folder).add(_records([*rows, *sorted(disk.all_withdrawn())[:5]]))
            disk.given.update(rows)

    @rule(label=st.sampled_from([None, *NEW_CLASSES]))
    def add_own_rows(self, label):
        rows = self._take(40, label)
        with suppress(RescindError):  # it lacks the class
            self.operator.add_rows(_records(rows))
            self.witness.memory.own.update(rows)

    @rule(name=st.sampled_from(NEW_CLASSES), which=devices)
    def add_class(self, name, which):
        if not (
            self.is_forest or HISTORIES
        ):  # exporting a wider network would double the test's time
            return
        with suppress(RescindError):  # it is there already, or work is under way
            self.operator.add_class(name)
        self.work(1)
        self.fleet.service.idle(1)
        self.add_rows(which, name)

    @rule(from_scratch=seldom, hold=seldom, then=steps)
    def train(self, from_scratch, hold, then):
        self.operator.train(rounds=1, from_scratch=from_scratch, hold=hold, wait=False)
        self.work(then)

    @rule(which=devices, host=st.sampled_from(HOSTS))
    def hold_new_rows_and_remove_old_ones(self, which, host):
        """The rows of a held run must not come in with a removal."""
        self.add_rows(which, None)
        self.train(from_scratch=False, hold=True, then=SETTLE)
        self.erase(host, strict=False, then=SETTLE)

    @rule()
    def promote(self):
        with suppress(WrongState):  # no model is held, or work is under way
            self.operator.promote()

    @rule(which=devices)
    def pause_or_resume(self, which):
        name = self._disk(which).name
        is_paused = any(each.paused for each in self.operator.devices() if each.name == name)
        with suppress(RescindError):  # it is not active, or work is under way
            (self.operator.resume if is_paused else self.operator.pause)(name)

    @rule()
    def roll_back(self):
        with suppress(RescindError):  # the last change was no run, or work is under way
            self.operator.rollback()

    # Mishaps

    @rule(which=st.lists(devices, min_size=1, max_size=3), then=steps)
    def switch(self, which, then):
        """Devices go offline, or come back."""
        for name in sorted({self._disk(index).name for index in which}):
            (self.fleet.stop if name in self.fleet.agents else self._start)(name)
        self.work(then)

    @rule()
    def degrade_the_link(self):
        self.fleet.broker.faults = Faults(drop=0.1, repeat=0.1, reorder=0.1)

    @rule(which=devices, new=seldom)
    def image(self, which, new):
        """A device joins under a new name, or again under its own with an empty disk."""
        old, rows = self._disk(which), self._take(150)
        state = {device.name: device.state for device in self.operator.devices()}.get(old.name)
        if new or state != "active":
            name = f"d{len(self.disks)}"
            self.fleet.join(name, flows_of(rows))
        else:
            name, shelf = old.name, self.root / f"shelf-{len(self.witness.disks)}"
            old.folder = shutil.copytree(old.folder, shelf)
            self.fleet.reimage(name, flows_of(rows))
        self._install(name, rows)

    @rule(which=devices, then=steps)
    def put_back(self, which, then):
        """A device's folder is replaced by a copy from before an erasure."""
        disk, copy = self._disk(which), self.root / "copy"
        self.work(SETTLE)
        shutil.copytree(disk.folder, copy)
        self.erase(HOSTS[which], strict=False, then=SETTLE)
        self._replace_folder(disk, copy)
        self.work(then)

    @rule(which=devices, then=steps)
    def lose_rows_that_taught(self, which, then):
        """The copy is from before some rows that have trained since, and then those are erased."""
        disk, copy = self._disk(which), self.root / "copy"
        self.work(SETTLE)
        shutil.copytree(disk.folder, copy)
        before = set(disk.given)
        self.add_rows(which, None)
        self.train(from_scratch=False, hold=True, then=SETTLE)
        self.promote()
        self.work(SETTLE)
        disk.lost |= disk.given - before
        self._replace_folder(disk, copy)
        self.erase(HOSTS[which], strict=False, then=then)

    def _replace_folder(self, disk, copy):
        if disk.name in self.fleet.agents:
            self.fleet.stop(disk.name)
        self.fleet.devices[disk.name].database.close()
        shutil.rmtree(disk.folder)
        self.fleet.devices[disk.name] = DeviceStore(copy.rename(disk.folder))
        self._start(disk.name)
        self.fleet.service.idle(2 if self.fleet.broker.faults == Faults() else 130)

    @rule(after=st.sampled_from([0, 3, 10, 30, 100]), then=steps)
    def restart(self, after, then):
        """The coordinator is stopped, once its work has looked for messages `after` times."""
        looks = itertools.count()

        def kill():
            if next(looks) >= after:
                raise Killed

        self.fleet.service.dispatcher.should_stop = kill
        with suppress(Killed):
            self.work(SETTLE)
        self.fleet.halt()
        self.fleet.reopen()
        self.witness.look()
        self.work(then)

    @rule()
    def back_up(self):
        file = self.root / f"backup-{len(self.backups)}"
        self.operator.backup(file)
        self.backups.append((file, self.witness.memory.copy()))

    @rule(which=st.integers(0, 2), then=steps)
    def restore(self, which, then):
        """The coordinator's folder is lost. The operator has kept every receipt."""
        (file, memory), folder = (
            self.backups[-1 - which % len(self.backups)],
            self.fleet.store.folder,
        )
        self.fleet.halt()
        shutil.rmtree(folder)
        self.hours += 1
        self.operator = Coordinator.restore(file, folder, receipts=[self.witness.archive])
        self.fleet.reopen()
        self.witness.memory = memory.copy()
        self.witness.look(restored=True)
        self.work(then)

    # The service, and what must hold

    @rule(count=steps)
    def work(self, count):
        service = self.fleet.service
        for _ in range(count):
            self.witness.look()
            service.idle(0.3)
            if not service.work():
                return self._all_has_ended()
        assert count < SETTLE, "the service never comes to rest"
        return self.witness.look()

    @invariant()
    def the_folders_agree(self):
        self.witness.look()

    def teardown(self):
        with self.stack:
            if sys.exc_info()[0] is None:
                self.finish()

    def finish(self):
        """All devices return. Each that the coordinator can hear is answered, and wipes."""
        broker = self.fleet.broker
        timeout = 2 if broker.faults == Faults() else 61  # by when a lost hello is repeated
        broker.faults = Faults()
        for name in sorted(self.disks.keys() - self.fleet.agents.keys()):
            self._start(name)
        self.fleet.service.idle(timeout)
        self.work(SETTLE)
        known = self.witness.memory.disks  # a restore loses the keys of those that joined since
        self.operator.revoke(*(name for name in known if known[name] is not self.disks[name]))
        self.fleet.service.idle(1)
        self.work(SETTLE)
        for request in self.operator.requests():
            if request.state == "failed":
                self.operator.retry(request.number, wait=False)
            elif request.state == "awaiting" and request.repeats and not request.outstanding:
                self.operator.close_request(request.number, wait=False)
        self.work(SETTLE)
        assert "awaiting" not in {request.state for request in self.operator.requests()}
        self.fleet.service.idle(2)
        self.the_folders_agree()
        self.witness.audit()
        revoked = {device.name for device in self.operator.devices() if device.revoked}
        for name, disk in self.disks.items():
            if name not in revoked and self.witness.memory.disks.get(name) is disk:
                assert not self.witness.unanswered(disk), f"a withdrawal of {name} never ends"
                for removal in self.witness.receipts.values():
                    held = self.witness.still_held(disk, removal)
                    assert not held, f"{name} keeps {held} after request {removal.request.number}"

    def _all_has_ended(self):
        for request in self.operator.requests():
            is_stuck = request.state in ("failed", "awaiting") and request.activity
            assert request.state == "deployed" or is_stuck, request
        assert not self.fleet.store.runs.unfinished()

    def _forget(self, is_valid, method, *, strict, compromised=False, devices=(), label=None):
        try:
            request = self.operator.forget(
                devices=devices, label=label, method=method, strict=strict,
                compromised=compromised, wait=False,
            )  # fmt: skip
        except RescindError:
            if is_valid:
                raise
            return
        self.witness.asked_devices.update(devices)
        self.witness.asked_classes.update([label] if label else [])
        terms = {"strict": strict, "retrain": method == "retrain", "compromised": compromised}
        self.witness.memory.terms.setdefault(request.number, set()).update(filter(terms.get, terms))

    def _install(self, name, rows):
        pseudonym, folder = (
            self.fleet.store.members[name].pseudonym,
            self.fleet.devices[name].folder,
        )
        self.disks[name] = self.witness.memory.disks[name] = Disk(
            name, pseudonym, folder, set(rows)
        )
        self.witness.disks.append(self.disks[name])
        self.fleet.stop(name)
        self._start(name)

    def _start(self, name):
        history, disk = self, self.disks[name]

        class Watched(Worker):
            def train(self, *arguments):
                source = history.fleet.store.members[name].source
                taught = history.witness.memory.taught.setdefault(source, set())
                taught.update(disk.rows("withdrawal = ''"))
                return super().train(*arguments)

            def tally(self, model, step, excluded):
                if not step.recount:
                    history._offer(disk)
                return super().tally(model, step, excluded)

        self.fleet.start(name, Watched)

    def _offer(self, disk):
        if self.is_forest:
            self.witness.recounter.offer(disk.pseudonym, disk.rows(TRAINING))

    def _disk(self, index):
        """The latest first, so that devices which join later get their turn."""
        return [*self.disks.values()][-1 - index % len(self.disks)]

    def _take(self, count, label=None):
        return [
            row._replace(label=label or row.label) for row in itertools.islice(self.fresh, count)
        ]

    def _seed_secrets_and_clock(self):
        """A history must repeat itself, and restores and receipts are numbered by the clock."""
        start, broker = int(time.time()) + 3600, self.fleet.broker
        for seeded in (
            patch.object(random.SystemRandom, "randbytes", random.Random(0).randbytes),
            patch("time.time", lambda: start + 3600 * self.hours + broker.clock + self.fleet.skew),
        ):
            self.stack.enter_context(seeded)


def _records(rows):
    return records(flows_of(rows)) if rows else []


@pytest.fixture
def network(hasty):
    with closing(hasty()) as fleet:
        fleet.change_recipe(warm_start_steps=20, local_steps=3)
        _thin_own_rows(fleet, 8)
        return fleet.folder, SPLIT.devices


@pytest.fixture
def forest(small_trees, tmp_path):
    """With rows at the coordinator too, and so with grown trees."""
    given = [flows[:150] for flows in SPLIT.devices]
    with closing(forest_fleet(tmp_path, given, own=SPLIT.coordinator[:300])) as fleet:
        assert fleet.train().state == "published"
        return fleet.folder, given


def _thin_own_rows(fleet, every):
    for part in ("seed", "validation"):
        rows = fleet.store.own_rows[part]
        fleet.store.own_rows[part] = rows.only(np.arange(len(rows.labels)) % every == 0)
    fleet.store.database.scrub()


@pytest.mark.parametrize(("kind", "histories"), [("network", 3), ("forest", 10)])
def test_any_history_keeps_the_promises(kind, histories, request, tmp_path_factory):
    template, given = request.getfixturevalue(kind)
    run_state_machine_as_test(
        lambda: History(template, given, tmp_path_factory.mktemp("history")),
        settings=settings(
            max_examples=HISTORIES or histories,
            stateful_step_count=16,
            phases=[Phase.generate, *[Phase.shrink] * bool(HISTORIES)],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.parametrize("kind", ["network", "forest"])
def test_a_history_with_every_kind_of_request(kind, request, tmp_path_factory):
    """Whatever the random ones happen to draw, each check meets a receipt here."""
    history = History(*request.getfixturevalue(kind), tmp_path_factory.mktemp("history"))
    with history.stack:
        history.add_class("Novel", which=3)
        history.withdraw(0, portions=1, leave=False, offline=False, then=SETTLE)
        history.pause_or_resume(2)
        history.hold_new_rows_and_remove_old_ones(2, HOSTS[8])
        history.pause_or_resume(2)
        history.restore(0, then=0)
        history.withdraw(1, portions=2, leave=True, offline=True, then=0)
        history.forget_devices([1], "auto", strict=False, compromised=False, then=SETTLE)
        history.ask_for_more(0, by_retry=True, then=2)
        history.restart(after=10, then=SETTLE)
        history.image(0, new=False)
        history.switch([3], then=0)
        history.erase(HOSTS[5], strict=False, then=1)
        history.restart(after=3, then=SETTLE)
        history.put_back(3, then=SETTLE)
        history.lose_rows_that_taught(3, then=SETTLE)
        history.forget_class("Scan", retrain=False, strict=False, then=SETTLE)
        history.remove_own_rows(then=SETTLE)
        history.restore(0, then=SETTLE)
        history.train(from_scratch=False, hold=False, then=SETTLE)
        history.finish()
        scopes = {removal.request.scope for removal in history.witness.receipts.values()}
        assert scopes == {"rows", "device", "class", "own"}
        if history.is_forest:
            assert history.witness.recounter.recounts_checked >= 5
            novel = [row for row in history.disks["d0"].given if row.label == "Novel"]
            left = sum(
                host_of(row) not in (HOSTS[3], HOSTS[5], HOSTS[8]) for row in novel
            )  # the erased
            assert Device(history.disks["d0"].folder).status().set_aside == {"Novel": left}
