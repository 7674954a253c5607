"""Restores of a fleet that has changed much since its backup, and fleets without own rows."""

import signal
import subprocess
import sys
from contextlib import closing

import pytest

from coordinator import Coordinator, RescindError
from coordinator.data.dataset import write_flows
from coordinator.models.neural.base import clean_base
from coordinator.store.records import class_source
from coordinator.training.metrics import predictions_on
from edge_sdk.common.storage.layout import MODEL_FILE
from tests.coordinator.probes import exact_fleet, holders, operator, restored, rows_as_stored
from tests.support import DATASET, OWN_ROWS, SPLIT


@pytest.fixture
def file(tmp_path):
    return lambda flows: write_flows(tmp_path / "rows.csv", DATASET.schema, flows)


@pytest.fixture
def exact(tmp_path):
    with closing(exact_fleet(tmp_path)) as fleet:
        fleet.join("d0", SPLIT.devices[0])
        fleet.train()
        yield fleet


@pytest.fixture
def backup(tmp_path):
    return tmp_path / "backup"


def repeats(fleet):
    return [(r.repeats, r.removal.method) for r in operator(fleet).requests() if r.repeats]


@pytest.mark.parametrize("model", ["network", "exact"])
def test_a_backup_whose_rows_were_all_replaced_restores(request, model, file, backup, caplog):
    fleet = request.getfixturevalue("hasty" if model == "network" else model)
    fleet = fleet() if model == "network" else fleet
    founding = OWN_ROWS if model == "network" else SPLIT.coordinator
    operator(fleet).backup(backup)
    operator(fleet).add_rows(file(SPLIT.test))
    operator(fleet).remove_rows(file(founding), wait=False)
    fleet.settle()
    fleet.forget(["d1"] if model == "network" else [fleet.join("d1", SPLIT.devices[1]) or "d1"])

    with closing(restored(fleet, backup)) as fleet:
        assert holders(fleet, rows_as_stored(SPLIT.coordinator)) == []
        assert "own/0" not in fleet.store.ledger.lineage
        assert not any(each.own_rows for each in operator(fleet).classes())
        is_blank = predictions_on(fleet.model, SPLIT.test).called_benign() == 100
        assert is_blank == ("DETECTS NOTHING" in caplog.text) == (model == "network")

        operator(fleet).add_rows(file(SPLIT.test))
        assert fleet.train(from_scratch=True).state == "published"
        assert predictions_on(fleet.model, SPLIT.coordinator).detected() > 50


def test_rows_that_came_and_went_after_the_backup_cost_no_model(exact, file, backup):
    operator(exact).backup(backup)
    weights = exact.model.description.weights
    operator(exact).add_rows(file(SPLIT.test))
    operator(exact).remove_rows(file(SPLIT.test), wait=False)
    exact.settle()

    with closing(restored(exact, backup)) as fleet:
        assert (repeats(fleet), fleet.model.description.weights) == ([], weights)


def test_a_backup_from_while_own_rows_were_being_removed_finishes_that(exact, file, backup):
    operator(exact).remove_rows(file(SPLIT.coordinator[:60]), wait=False)
    operator(exact).backup(backup)
    exact.settle()

    with closing(restored(exact, backup)) as fleet:
        assert "own/0" not in fleet.store.ledger.lineage


def test_a_class_and_a_device_that_came_and_went_stay_gone(exact, backup, tmp_path):
    operator(exact).backup(backup)
    operator(exact).add_class("Novel")
    exact.settle()
    novel = SPLIT.test[:100]
    novel = type(novel)(novel.numbers, novel.words, novel.labels.copy())
    novel.labels[:] = "Novel"
    exact.join("late", SPLIT.devices[1])
    exact.add("d0", novel)
    exact.stop("d0"), exact.stop("late")
    exact.forget(["late"])
    exact.join("helper", SPLIT.devices[2])
    exact.change_recipe(quorum=0.1)
    assert exact.forget_class("Novel").receipt
    assert holders(exact, rows_as_stored(novel)) == ["d0"]

    with closing(restored(exact, backup)) as fleet:
        assert operator(fleet).status().forgotten_classes == ["Novel"]
        assert holders(fleet, rows_as_stored(novel)) == []
        assert [device.name for device in operator(fleet).devices()] == ["d0"]
        assert [r.state for r in operator(fleet).requests()] == ["deployed"] * 2
        operator(fleet).report(tmp_path / "report.html")
        assert fleet.train().state == "published"


def test_what_a_restore_cannot_mend_is_said(hasty, backup, caplog):
    fleet = hasty()
    operator(fleet).backup(backup)
    operator(fleet).add_class("Novel")
    fleet.settle()
    fleet.join("late", SPLIT.test)
    fleet.settle(), fleet.stop("late")
    fleet.forget(["late"]), fleet.forget(["d0"])

    restored(fleet, backup).close()

    assert "request 1 was enrolled after the backup" in caplog.text
    assert "1 class(es) that were added after the backup" in caplog.text


def test_forgetting_every_founding_class_still_restores(exact, backup, file):
    operator(exact).backup(backup)
    founding, rows = exact.model.classes.names, SPLIT.test
    operator(exact).add_class("Calm", benign=True), operator(exact).add_class("Storm")
    operator(exact).add_rows(file(rows[rows.labels == "Scan"]), label="Storm")
    operator(exact).add_rows(file(rows[rows.labels == "Benign"]), label="Calm")
    exact.settle()
    assert all(exact.forget_class(name).receipt for name in founding)

    with closing(restored(exact, backup)) as fleet:
        assert operator(fleet).status().classes == ["Unclassified"]
        assert holders(fleet, rows_as_stored(SPLIT.coordinator)) == []


def test_a_removal_that_was_exact_by_discard_is_not_repeated_approximately(hasty, backup):
    fleet = hasty()
    fleet.join("new", SPLIT.test)
    assert fleet.train(1).state == "published"
    operator(fleet).backup(backup)
    operator(fleet).rollback()
    assert fleet.forget(["new"]).removal.method == "discard"

    with closing(restored(fleet, backup)) as fleet:
        assert repeats(fleet) == [(1, "retrain")]


@pytest.mark.parametrize("backed_up", ["before", "between"])
def test_a_restore_ends_at_the_stronger_of_two_receipts(simulate, backup, backed_up):
    fleet = simulate()
    fleet.change_recipe(warm_start_steps=60, rounds=1, local_steps=4)
    gone = {fleet.store.members["d0"].source, class_source(fleet.model.classes.names.index("Scan"))}
    if backed_up == "before":
        operator(fleet).backup(backup)
    assert fleet.forget(["d0"]).removal.strength == "approximate"
    if backed_up == "between":
        assert fleet.forget_class("Scan").removal.strength == "suppressed"
        operator(fleet).backup(backup)
        fleet.forget_class("Scan", method="retrain")
    else:
        gone = {source for source in gone if source.startswith("device")}
        fleet.forget(["d0"], method="retrain")

    with closing(restored(fleet, backup)) as fleet:
        assert repeats(fleet)[-1][1] == "retrain"
        assert gone.isdisjoint(fleet.store.ledger.lineage)


def test_work_that_needs_seed_rows_says_that_none_is_left(hasty, file):
    fleet = hasty()
    store, everything = fleet.store, fleet.model.classes.live
    for part in ("seed", "validation"):
        store.own_rows[part] = store.own_rows[part].without(everything)
    store.own_rows.start_generation()

    assert operator(fleet).limit_false_alarms(None).recalls == {}
    with pytest.raises(RescindError, match=r"no seed row .* `rescind data add`"):
        clean_base(fleet.service.env)
    assert operator(fleet).add_rows(file(SPLIT.test)).rows == len(SPLIT.test)


def test_rows_are_off_the_disk_while_their_request_still_waits(fleet, file):
    private = SPLIT.coordinator[:60]
    assert holders(fleet, rows_as_stored(private)) == ["fleet"]

    assert operator(fleet).remove_rows(file(private), wait=False).state == "received"

    assert holders(fleet, rows_as_stored(private)) == []


KILLED = """
import os, sys
from coordinator import Coordinator
from coordinator.store.folder import Store

coordinator = Coordinator(sys.argv[1])
Store.write_files = lambda store: os.kill(os.getpid(), 9)
coordinator.{}
"""


@pytest.mark.parametrize("call", ["rollback()", "limit_false_alarms(20)", "add_class('Novel')"])
def test_a_killed_release_leaves_no_stale_model_file(exact, call):
    folder, before = exact.store.folder, exact.model.version

    killed = subprocess.run([sys.executable, "-c", KILLED.format(call), folder], timeout=120)

    assert (killed.returncode, exact.model.version > before) == (-signal.SIGKILL, True)
    assert not (folder / MODEL_FILE).exists()
    Coordinator(folder)
    assert (folder / MODEL_FILE).read_bytes() == exact.model.to_bytes()
