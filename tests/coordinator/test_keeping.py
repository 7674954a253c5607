"""Rollback, export, backup and restore."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from coordinator import Coordinator, RescindError
from edge_sdk import VerificationError, verify
from tests.coordinator.probes import (
    assert_ledger_adds_up,
    entries,
    entry_of,
    holders,
    operator,
    pieces,
    queue_run,
    restored,
    rows_as_stored,
    weights_of,
)
from tests.support import SPLIT


def test_a_rollback_brings_back_weights_and_entries_as_a_new_version(hasty):
    fleet = hasty()
    model, booked = fleet.model, entries(fleet.store.database)
    fleet.join("new", SPLIT.test)
    assert fleet.train(2).state == "published"
    assert fleet.model.digest != model.digest

    assert operator(fleet).rollback().version == "1.4"
    fleet.settle()

    assert {device.model().digest for device in fleet.devices.values()} == {model.digest}
    np.testing.assert_equal(entries(fleet.store.database), booked)
    assert_ledger_adds_up(fleet)
    assert fleet.forget(["new"]).removal.method == "discard"


def test_a_rollback_crosses_no_deletion_no_rollback_and_no_work(hasty):
    fleet = hasty()
    queue_run(fleet, 1)
    with pytest.raises(RescindError, match="under way"):
        operator(fleet).rollback()
    fleet.settle()
    operator(fleet).rollback()
    with pytest.raises(RescindError, match="comes from rollback of training run 2"):
        operator(fleet).rollback()

    fleet.train(1)
    fleet.forget(["d0"])
    with pytest.raises(RescindError, match="comes from request 1"):
        operator(fleet).rollback()


def test_an_export_proves_that_todays_model_descends_from_the_cleaned_one(hasty, tmp_path):
    fleet, bundle = hasty(), tmp_path / "bundle"
    key = fleet.folder / "fleet/coordinator.pub"
    fleet.forget(["d0"])
    fleet.train(1), fleet.train(1)

    operator(fleet).export(1, bundle, with_model=True)

    assert [retest.passed for retest in verify(bundle, key).retests] == [True]
    whole = json.loads((bundle / "descent.json").read_text())
    assert len(whole["entries"]) == 3
    for gap in range(3):
        kept = [entry for place, entry in enumerate(whole["entries"]) if place != gap]
        (bundle / "descent.json").write_text(json.dumps(whole | {"entries": kept}))
        with pytest.raises(VerificationError, match="does not lead"):
            verify(bundle, key)


def test_what_was_removed_since_a_backup_stays_gone_after_restoring_it(hasty, tmp_path):
    fleet, backup = hasty(), tmp_path / "backup"
    own_scans = SPLIT.coordinator[SPLIT.coordinator.labels == "Scan"]
    traces = {
        "weights": weights_of(fleet),
        "d0's entry": pieces(entry_of(fleet, "d0").tobytes()),
        "d1's entry": pieces(entry_of(fleet, "d1").tobytes()),
        "the class's rows": rows_as_stored(own_scans),
    }
    operator(fleet).backup(backup)
    assert all(any(n in backup.read_bytes() for n in needles) for needles in traces.values())
    fleet.forget(["d0"], compromised=True)
    fleet.withdraw("d1", SPLIT.devices[1][:200])
    fleet.forget_class("Scan")
    newest = fleet.model.version
    fleet.stop("d0")
    shutil.rmtree(fleet.folder / "devices/d0")  # revoked, so beyond any order to wipe

    with closing(restored(fleet, backup)) as fleet:
        assert {what: holders(fleet, needles) for what, needles in traces.items()} == {
            what: [] for what in traces
        }
        requests = operator(fleet).requests()
        assert [(r.state, r.repeats) for r in requests] == [
            ("deployed", repeats) for repeats in (0, 0, 0, 1, 2, 3)
        ]
        assert all(verify(r.receipt, fleet.folder / "fleet/coordinator.pub") for r in requests)
        assert fleet.store.members["d0"].revoked
        assert {d.model().version for d in fleet.devices.values()} == {fleet.model.version}
        assert fleet.model.version > newest
        assert fleet.train(1).state == "published"
        with pytest.raises(RescindError, match="export request 4"):
            operator(fleet).export(1, tmp_path / "bundle")


def test_without_its_receipts_a_restore_brings_data_back_but_no_receipt_is_lost(hasty, tmp_path):
    fleet, backup = hasty(), tmp_path / "backup"
    operator(fleet).backup(backup)
    first = fleet.withdraw("d1", SPLIT.devices[1][:50]).receipt

    with closing(restored(fleet, backup, with_receipts=False)) as fleet:
        assert entry_of(fleet, "d1") is not None
        second = fleet.forget(["d1"]).receipt

    held = {path.read_bytes() for path in fleet.folder.glob("devices/d1/receipts/*.json")}
    assert held == {first, second}


def test_a_backup_is_private_and_overwrites_nothing(fleet, tmp_path):
    operator(fleet).backup(tmp_path / "backup")

    assert not (tmp_path / "backup").stat().st_mode & 0o077
    for place, cause in ((tmp_path / "backup", "exists"), (fleet.folder / "fleet/b", "cannot lie")):
        with pytest.raises(RescindError, match=cause):
            operator(fleet).backup(place)


def newer(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 99")


def overwritten(path):
    with open(path, "r+b") as file:
        file.seek(3 * 4096)
        file.write(b"\xff" * 12 * 4096)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:20_000])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(newer, "upgrade Rescind"), (overwritten, "damaged"), (cut_short, "damaged")],
)
def test_a_damaged_or_newer_fleet_is_refused_untouched(templates, tmp_path, spoil, cause):
    folder = shutil.copytree(templates / "trained/fleet", tmp_path / "fleet")
    spoil(folder / "fleet.db")
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}

    with pytest.raises(RescindError, match=cause):
        Coordinator(folder).start()
    with pytest.raises(RescindError, match=f"cannot be restored: .*{cause}"):
        Coordinator.restore(folder / "fleet.db", tmp_path / "new", receipts=[])

    assert before == {path: path.read_bytes() for path in before}
    assert not (tmp_path / "new").exists()
