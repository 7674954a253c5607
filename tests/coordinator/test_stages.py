"""A request stays open while devices are away, finishes by itself, and claims only what is so."""

import shutil
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest

from coordinator import Coordinator
from coordinator.audit.gate import Ruling
from coordinator.models.neural.family import NeuralFamily
from coordinator.operations.removal import Forget
from coordinator.requests import erasure
from coordinator.service import runs
from coordinator.service.runs import Trainer
from coordinator.status import monitoring
from coordinator.store.queries import Trial
from coordinator.store.records import Recipe, Run, now
from coordinator.store.tokens import Tokens
from edge_sdk import Device, verify
from edge_sdk.detection.remembering import flush_all
from edge_sdk.store.folder import DeviceStore
from protocol.errors import Unavailable, WrongState
from protocol.receipts.selector import Found, Selector
from protocol.receipts.statement import sum_up
from tests.coordinator.probes import entry_of, operator, restored, stop_all
from tests.coordinator.test_erasure import OTHER, OWN, SITES, erase, not_the_hosts, page_of, trained
from tests.places import HOST, holds_address, placed, records
from tests.support import SPLIT, end_token, new_token

NOBODY = "192.0.2.200"


@pytest.fixture
def sites(tmp_path, small_trees):
    with closing(trained(tmp_path)) as fleet:
        yield fleet


def come_back(fleet, *names):
    for name in names:
        fleet.start(name)
    fleet.settle()
    return operator(fleet).requests()[-1]


def put_back(fleet, name, copy):
    folder = fleet.devices[name].folder
    fleet.stop(name)
    fleet.devices[name].database.close()
    shutil.rmtree(folder)
    fleet.devices[name] = DeviceStore(shutil.copytree(copy, folder))
    fleet.start(name)
    fleet.settle()


def test_with_everyone_away_nothing_changes_and_a_held_model_stays(sites):
    sites.add("d2", placed(SPLIT.test[:50], OTHER))
    sites.train(hold=True)
    digest = sites.model.digest
    stop_all(sites)

    first = erase(sites, NOBODY)

    assert (first.state, sum_up(first.removal)) == ("awaiting", "still open")
    assert not first.removal.forgetting_shown
    metrics = monitoring.metrics(sites.store, list, 1).decode()
    assert 'requests{state="open"} 1.0' in metrics
    assert 'requests{state="met"} 0.0' in metrics
    waiting = come_back(sites, "d0", "d1", "d2")
    assert (waiting.outstanding, waiting.removal.stage) == (["d3"], 1)
    last = come_back(sites, "d3")
    assert (last.state, last.removal.is_shown, last.removal.erased.searched) == (
        "deployed",
        True,
        4,
    )
    assert (sites.model.digest, last.removal.unconfirmed) == (digest, [])
    sites.promote()
    assert sites.model.digest != digest


def test_the_final_receipt_has_the_totals_and_the_model_of_a_fleet_without_the_flows(
    sites, tmp_path
):
    sites.stop("d1")
    first = erase(sites, HOST)
    assert sites.store.members["d1"].source in sites.store.ledger.lineage
    assert "Interim certificate" in page_of(sites, first, tmp_path / "early")

    last = come_back(sites, "d1")

    assert (first.removal.erased.found, last.removal.erased.found) == (Found(100), Found(200))
    assert (last.subjects, last.removal.is_shown) == (["d0", "d1"], True)
    page = page_of(sites, last, tmp_path / "late")
    assert all(words in page for words in ("200 records", "exactly free", "Nothing, among"))
    key, receipts = sites.folder / "fleet/coordinator.pub", sites.folder / "fleet/receipts"
    assert verify(last.receipt, key).removal == last.removal
    assert verify(receipts / "request-1-interim-1.json", key).removal == first.removal
    with closing(trained(tmp_path, map(not_the_hosts, SITES))) as clean:
        assert sites.model.digest == clean.model.digest


@pytest.mark.parametrize("strict", [False, True])
def test_an_absent_part_leaves_at_the_deadline_or_if_strict_at_once(sites, monkeypatch, strict):
    def has_part():
        return sites.store.members["d2"].pseudonym in sites.store.ledger.statistics(
            sites.store.ledger.draft()
        )

    sites.stop("d2")
    digest, parts, start = sites.model.digest, [], now()
    erase(sites, NOBODY, strict=strict)
    for days in (13, 15):
        monkeypatch.setattr(erasure, "now", lambda days=days: start + timedelta(days=days))
        sites.settle()
        parts.append(has_part())

    assert parts == [not strict, False]
    assert come_back(sites, "d2").state == "deployed"
    sites.settle()  # the run begins once the site has taken the final receipt
    assert (sites.model.digest, sites.store.runs[2].state) == (digest, "published")


def test_a_gateway_that_is_gone_for_good_is_given_up(sites, tmp_path):
    sites.stop("d1")
    sites.stop("d2")
    erase(sites, HOST)
    with pytest.raises(WrongState, match="does not await d0"):
        operator(sites).close_request(1, devices=["d0"], wait=False)

    operator(sites).close_request(1, devices=["d1"], wait=False)
    assert come_back(sites).outstanding == ["d2"]
    last = come_back(sites, "d2")

    gone = sites.store.members["d1"]
    assert (last.state, last.removal.erased.gone) == ("deployed", [gone.pseudonym])
    assert gone.revoked
    assert not any(map(gone.is_source, sites.store.ledger.lineage))
    assert "gone for good" in page_of(sites, last, tmp_path / "bundle")
    with pytest.raises(WrongState, match="awaits no device"):
        operator(sites).close_request(1, wait=False)


@pytest.mark.parametrize("backed_up", ["before", "while it is open"])
def test_an_open_erasure_outlives_a_restore(tmp_path, small_trees, backed_up):
    fleet = trained(tmp_path)
    fleet.stop("d1")
    for moment in ("before", "while it is open"):
        if moment == backed_up:
            operator(fleet).backup(tmp_path / "backup")
        if moment == "before":
            erase(fleet, HOST)

    with closing(restored(fleet, tmp_path / "backup")) as again:
        last = come_back(again)
        assert (last.state, last.removal.erased.found) == ("deployed", Found(200))
        assert not holds_address(again.folder)
        operator(again).export(last.number, tmp_path / "bundle")
        assert verify(tmp_path / "bundle", again.folder / "fleet/coordinator.pub", address=HOST)


@pytest.mark.parametrize("kind", ["forest", "network"])
def test_a_copy_that_is_older_than_what_it_taught_has_not_searched_that(kind, request, tmp_path):
    fleet = (
        request.getfixturevalue("sites") if kind == "forest" else request.getfixturevalue("hasty")()
    )
    if kind == "network":
        fleet.add("d3", placed(SPLIT.devices[3][:9], OTHER))  # so that something has an address
    before = fleet.model.digest
    shutil.copytree(fleet.devices["d2"].folder, tmp_path / "copy")
    fleet.add("d2", placed(SPLIT.test[:300], NOBODY))
    fleet.train(1, hold=True)
    fleet.promote()
    put_back(fleet, "d2", tmp_path / "copy")

    done = erase(fleet, NOBODY)

    assert (done.subjects, done.removal.erased.forgetful) == (["d2"], 1)
    assert fleet.model.digest == before if kind == "forest" else entry_of(fleet, "d2") is None
    assert "no longer held all" in page_of(fleet, done, tmp_path / "bundle")
    assert erase(fleet, NOBODY).subjects == []


def test_flows_that_only_detection_kept_are_counted(sites, tmp_path):
    Device(sites.devices["d3"].folder).score(records(placed(SPLIT.test[:7], NOBODY)))
    flush_all()

    done = erase(sites, NOBODY)

    assert done.removal.erased.found == Found(remembered=7)
    assert "It found and deleted 7 records" in page_of(sites, done, tmp_path / "bundle")


def test_a_network_waits_for_a_quorum_and_the_first_one_back_is_none(hasty):
    fleet = hasty()
    fleet.add("d0", placed(SPLIT.devices[0], HOST, OTHER))
    fleet.settle()
    digest = fleet.model.digest
    stop_all(fleet)
    erase(fleet, HOST)

    alone = come_back(fleet, "d0")

    assert (alone.state, fleet.model.digest) == ("awaiting", digest)
    with pytest.raises(Unavailable, match="until enough devices"):
        Forget().conclude(alone, alone)
    assert come_back(fleet, "d1").removal.settings["recovery_rounds"] > 0
    last = come_back(fleet, "d2", "d3").removal
    assert (last.method, last.strength, last.stage, last.is_final) == (
        "subtract",
        "approximate",
        3,
        True,
    )
    assert len(last.canaries) == 1


@pytest.mark.parametrize("compromised", [False, True])
def test_only_a_compromised_device_leaves_a_network_with_nobody_online(hasty, compromised):
    stop_all(fleet := hasty())

    request = fleet.forget(["d0"], compromised=compromised)

    assert request.state == ("deployed" if compromised else "awaiting")
    assert come_back(fleet, "d1", "d2").state == "deployed"


def test_own_rows_that_are_erased_during_a_switch_leave_the_new_model(
    tmp_path, small_trees, monkeypatch
):
    with closing(trained(tmp_path, SITES, OWN)) as fleet:
        fleet.change_recipe(warm_start_steps=20, local_steps=3)
        begin = Trainer._begin_switch

        def erase_meanwhile(*arguments):
            begun = begin(*arguments)
            operator(fleet).erase([HOST], wait=False)
            return begun

        monkeypatch.setattr(Trainer, "_begin_switch", erase_meanwhile)
        monkeypatch.setattr(runs, "rule_on", lambda *_: Ruling("released", ""))
        monkeypatch.setattr(NeuralFamily, "recipe", lambda *_: Recipe(rounds=1))
        fleet.train(switch_to="edge")

        assert (fleet.store.network, fleet.store.requests[1].removal.method) == ("edge", "retrain")
        assert "own/0" not in fleet.store.ledger.lineage


def test_a_request_that_was_made_exact_gives_that_certificate_and_is_not_redone(hasty, tmp_path):
    fleet = hasty()
    first = fleet.forget(["d0"], method="subtract")

    numbers = [fleet.intake.retry(1, "retrain"), fleet.settle(), fleet.intake.retry(1, "retrain")]

    assert (numbers, len(fleet.store.requests)) == ([2, None, 2], 2)
    assert "exactly free" in page_of(fleet, first, tmp_path / "bundle")


def test_the_trial_of_an_erasure_or_a_class_is_what_the_request_then_does(tmp_path, small_trees):
    with closing(trained(tmp_path, SITES, OWN)) as fleet:
        order = Selector.of(bytes(16), [HOST])
        label = fleet.model.classes.names.index("Scan")
        for trial, remove in (
            (Trial([], ["exact"], order=order), lambda: erase(fleet, HOST)),
            (Trial([], ["exact"], label), lambda: fleet.forget_class("Scan")),
        ):
            before = fleet.model.digest, [d.rows.total() for d in fleet.devices.values()]
            fleet.service.answer_query(trial)
            assert (fleet.model.digest, [d.rows.total() for d in fleet.devices.values()]) == before
            remove()
            assert trial.model.weights == fleet.model.description.weights
        scans = [cell for cells in trial.scores.values() for cell in cells if cell.label == label]
        assert (label in {c.before for c in scans}, label in {c.after for c in scans}) == (
            True,
            False,
        )


def test_a_preview_warns_of_a_telling_reference_and_of_a_repeat(sites):
    erase(sites, HOST, NOBODY)
    ask = partial(operator(sites).erase, dry_run=True)

    again = ask([NOBODY, f"::ffff:{HOST}"], reference=f"about {HOST}.")

    assert ["request 1" in again.warnings[0], "reference" in again.warnings[1]] == [True, True]
    assert ask([HOST], reference=f"about {OTHER}").warnings == []
    scans = next(each.device_rows for each in operator(sites).classes() if each.name == "Scan")
    assert operator(sites).forget(label="Scan", dry_run=True).rows == scans > 0


def test_a_runs_note_goes_with_the_site_that_it_names(sites):
    for number, note in enumerate(["model 1.2. At d1, recall fell to 5%.", "At d10, it fell."], 7):
        sites.store.runs[number] = Run(number, 1, False, "published", note=note)

    sites.forget(["d1"])

    assert "recall" not in sites.store.runs[7].note
    assert (sites.store.runs[7].note[:9], sites.store.runs[8].note) == (
        "model 1.2",
        "At d10, it fell.",
    )


@pytest.mark.parametrize("with_receipts", [True, False])
def test_a_restore_lets_nobody_back_in(tmp_path, small_trees, with_receipts):
    fleet = trained(tmp_path)
    folder = fleet.folder / "fleet"
    for name in ("stays", "fired"):
        new_token(folder, name, "operator")
    Coordinator(folder).backup(tmp_path / "backup")
    end_token(folder, "fired")
    Coordinator(folder).revoke("d0")
    paused = Coordinator(folder).pause("d1").digest

    with closing(restored(fleet, tmp_path / "backup", with_receipts=with_receipts)) as again:
        assert [t.name for t in Tokens(again.store.database).values()] == ["stays"] * with_receipts
        members = again.store.members
        found = members["d0"].revoked, members["d1"].paused, again.model.digest == paused
        assert found == (with_receipts,) * 3
