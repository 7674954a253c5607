"""Devices that sleep, fill their disk, run out of bytes or come back from an old copy."""

import errno
import os
import shutil
import time
from datetime import timedelta

import pytest

from coordinator import Coordinator
from coordinator.status import reports
from coordinator.store import ledger
from edge_sdk import Device, RescindError
from edge_sdk.agent import budget
from edge_sdk.agent.doctor import examine
from edge_sdk.store.folder import DeviceStore
from protocol.wire.messages import CHECK_IN_SECONDS
from tests.coordinator.probes import assert_ledger_adds_up, entry_of
from tests.support import DATASET, SPLIT


def device(fleet, name):
    return Device(fleet.folder / "devices" / name)


def wait(fleet, seconds):
    """Quickly: the virtual clock jumps, with a look at the link after each minute."""
    for _ in range(int(seconds // 60)):
        fleet.broker.clock += 60
        fleet.service.idle(0.3)


def test_a_silent_device_goes_offline_and_late_and_catches_up_when_it_wakes(hasty, monkeypatch):
    fleet = hasty()
    fleet.stop("d3")
    later = reports.now() + timedelta(hours=2)
    for module in ("coordinator.status.reports", "coordinator.fleet.roster"):
        monkeypatch.setattr(f"{module}.now", lambda: later)

    wait(fleet, 3 * CHECK_IN_SECONDS)

    assert fleet.service.dispatcher.roster.online == {"d0", "d1", "d2"}
    assert list(Coordinator(fleet.folder / "fleet").status().late) == ["d3"]
    fleet.train(1), fleet.forget_class("Scan")
    fleet.start("d3")
    fleet.settle()
    assert fleet.devices["d3"].model().digest == fleet.model.digest
    assert Coordinator(fleet.folder / "fleet").status().late == {}


def test_a_device_past_its_bytes_sits_training_out_until_the_next_day(hasty, monkeypatch):
    fleet = hasty()
    device(fleet, "d0").limit(bytes_per_day=1)
    entry = entry_of(fleet, "d0")

    assert fleet.train(1).state == "published"

    assert (entry_of(fleet, "d0") == entry).all()
    assert "bytes" in fleet.store.members["d0"].hindrance
    assert fleet.devices["d0"].model().digest == fleet.model.digest
    device(fleet, "d0").limit(bytes_per_day=device(fleet, "d0").status().bytes_today)
    monkeypatch.setattr(budget, "_day", lambda: 0)
    fleet.train(1)
    assert (entry_of(fleet, "d0") != entry).any()


def test_a_file_that_would_pass_the_limit_on_rows_adds_nothing(fleet):
    gateway, schema = device(fleet, "d0"), DATASET.schema
    flows = [
        dict(zip([*schema.numeric, *schema.categorical], [*numbers, *words], strict=True))
        for numbers, words in zip(SPLIT.test.numbers[:11], SPLIT.test.words, strict=False)
    ]
    before = gateway.status().rows
    gateway.limit(rows=fleet.devices["d0"].rows.distinct() + 10)

    with pytest.raises(RescindError, match="nothing was added"):
        gateway.add(flows, label="Scan")

    assert gateway.status().rows == before
    assert gateway.add(flows[:10], label="Scan").rows == 10


def test_a_device_with_a_full_disk_keeps_its_model_says_so_and_recovers(hasty, monkeypatch):
    fleet, real_open = hasty(), os.open
    old = fleet.model.digest

    def full(path, *arguments):
        if "/d0/" in str(path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", full)
        fleet.train(1)
    assert fleet.devices["d0"].model().digest == old != fleet.model.digest
    assert Coordinator(fleet.folder / "fleet").status().unconfirmed == ["d0"]

    wait(fleet, CHECK_IN_SECONDS + 60)
    assert fleet.devices["d0"].model().digest == fleet.model.digest
    assert fleet.store.members["d0"].hindrance == ""


def test_a_device_that_was_restored_from_an_old_copy_catches_up(hasty, templates):
    fleet = hasty()
    fleet.train(1), fleet.train(1)
    fleet.stop("d0")
    fleet.devices["d0"].database.close()
    shutil.rmtree(folder := fleet.folder / "devices/d0")
    fleet.devices["d0"] = DeviceStore(shutil.copytree(templates / "trained/devices/d0", folder))

    fleet.start("d0")
    fleet.service.idle(3)

    assert fleet.devices["d0"].model().digest == fleet.model.digest


def test_a_removed_device_gets_its_receipt_although_it_holds_an_earlier_one(hasty):
    fleet = hasty()
    fleet.withdraw("d1", SPLIT.devices[1][:5])

    fleet.forget(["d1"])

    assert len(device(fleet, "d1").status().receipts) == 2


def test_a_restarted_agent_is_not_taken_for_a_clone(fleet):
    for _ in range(8):
        fleet.stop("d0")
        fleet.start("d0")
        fleet.service.idle(1)
    assert fleet.service.dispatcher.roster.clones.found(fleet.broker.clock) == {}


def test_doctor_warns_of_a_wrong_clock_and_of_an_older_coordinator(simulate, monkeypatch):
    class Stopped1970:
        time = staticmethod(lambda: 0.0)

    monkeypatch.setattr("edge_sdk.agent.loop.time", Stopped1970)
    monkeypatch.setattr("coordinator.fleet.roster.RELEASE", "0.0.9")
    store = simulate().devices["d0"]

    found = {
        f.link: f
        for f in examine(store, store.contacts["contact"], has_echoed=True, is_running=True)
        if f.verdict != "ok"
    }

    assert list(found) == ["clock", "version", "detection"]
    assert f"{round(time.time() / 60) // 1000:,}" in found["clock"].detail
    assert "upgrade the coordinator" in found["version"].detail


def test_a_round_that_spills_to_disk_gives_the_same_model(hasty, monkeypatch):
    in_memory, on_disk = hasty(), hasty()
    in_memory.train(2), in_memory.forget(["d0"])
    monkeypatch.setattr(ledger, "_MOST_IN_MEMORY", 1)

    on_disk.train(2), on_disk.forget(["d0"])

    assert on_disk.model.digest == in_memory.model.digest
    assert_ledger_adds_up(on_disk)
