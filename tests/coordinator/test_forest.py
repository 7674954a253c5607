"""The `forest`: a removal only takes away, and nothing that stays depends on what has left."""

from contextlib import closing

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from coordinator import Coordinator, RescindError
from coordinator.data.dataset import write_flows
from coordinator.requests import own_rows
from coordinator.store.ledger import HOUSE, OwnerStatistics
from coordinator.store.own_rows import digests
from coordinator.store.records import now
from coordinator.training.metrics import predictions_on
from edge_sdk import Device
from edge_sdk.agent import forest as on_device
from edge_sdk.agent.doctor import examine
from edge_sdk.agent.worker import Worker
from edge_sdk.common.readers.sensors import connections
from edge_sdk.store.folder import Contact
from protocol.crypto.keys import sha256
from protocol.model.encoder import Flows
from protocol.release import RELEASE
from protocol.wire.steps import Tally
from tests.coordinator.probes import (
    assert_ledger_adds_up,
    forest_fleet,
    holders,
    operator,
    pieces,
    restored,
    stop_all,
)
from tests.coordinator.recounts import assert_solved_from
from tests.places import HOST, placed, records
from tests.support import DATASET, SPLIT

SITES = [rows[:150] for rows in SPLIT.devices]


def macro_f1(fleet):
    return predictions_on(fleet.model, SPLIT.test).among(fleet.model.classes.live).macro_f1()


def detected(fleet, label):
    return predictions_on(fleet.model, SPLIT.test[SPLIT.test.labels == label]).detected()


def assert_it_is_what_the_rows_give(fleet, names):
    """Counted afresh from the devices' folders."""
    model, ledger = fleet.model, fleet.store.ledger
    counted = {
        fleet.store.members[name].pseudonym: on_device.tally(
            fleet.devices[name], model, Tally(), model.classes.masked
        ).packed
        for name in names
    }
    stored = ledger.statistics(ledger.draft())
    assert {owner: owned.packed.digest() for owner, owned in stored.items()} == {
        owner: packed.digest() for owner, packed in counted.items()
    }
    assert_solved_from(fleet, [OwnerStatistics(owner, "", each) for owner, each in counted.items()])
    assert_ledger_adds_up(fleet)


def test_a_fleet_without_rows_raises_no_alert_until_its_sites_have_taught_it(tmp_path):
    with closing(forest_fleet(tmp_path, SPLIT.devices)) as fleet:
        assert predictions_on(fleet.model, SPLIT.test).called_benign() == 100
        assert "DETECTS NOTHING" in operator(fleet).status().model_advice

        assert fleet.train().state == "published"

        assert macro_f1(fleet) > 75
        assert operator(fleet).status().model_advice == ""
        assert_it_is_what_the_rows_give(fleet, fleet.devices)


def test_classes_alone_found_a_fleet_on_the_sensors_features(tmp_path):
    status = Coordinator.create(tmp_path / "a", classes=["Scan", " flood", "SCAN"]).status()
    named = Coordinator.create(tmp_path / "b", classes=["Scan", "normal"]).status()

    assert (status.network, status.classes) == ("forest", ["Benign", "Scan", "flood"])
    assert status.features == [*connections.NUMERIC, *connections.CATEGORICAL]
    assert (status.benign_classes, named.benign_classes) == (["Benign"], ["normal"])
    assert not status.model.is_validated
    assert status.evaluation.basis.startswith("No site has judged")


def test_a_table_founds_a_forest_and_exact_is_the_same_model(small_trees, tmp_path):
    file = write_flows(tmp_path / "own.csv", DATASET.schema, SPLIT.coordinator)
    forest = Coordinator.create(tmp_path / "a", file)
    exact = Coordinator.create(tmp_path / "b", file, model="exact")

    assert (forest.status().network, exact.status().network) == ("forest", "exact")
    assert forest._context.store.model.parts == exact._context.store.model.parts
    assert forest._context.store.model.encoder.width == 18 + 4


def test_a_gateway_says_that_its_model_detects_nothing(small_trees, tmp_path, caplog):
    def says_so(device):
        caplog.clear()
        device.score(records(SPLIT.test[:2]))
        in_doctor = "DETECTS NOTHING" in str(
            examine(device._store, Contact(0, 0, RELEASE), has_echoed=True, is_running=True)
        )
        return "DETECTS NOTHING" in caplog.text, device.status().detects_nothing, in_doctor

    with closing(forest_fleet(tmp_path, [SITES[0][SITES[0].labels == "Benign"]])) as fleet:
        device = Device(fleet.devices["d0"].folder)
        assert all(says_so(device))
        fleet.train()
        assert all(says_so(device))
        fleet.add("d0", SITES[0])
        fleet.train(hold=True)
        fleet.promote()
        assert not any(says_so(device))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "--classes"),
        ({"classes": "Scan"}, "as a list"),
        ({"classes": ["benign"]}, "needs an attack class"),
        ({"classes": ["Scan", "a\nb"]}, "printable"),
        ({"classes": ["Scan"], "model": "exact"}, "needs rows"),
        ({"classes": ["Scan"], "label": "type"}, "need --data"),
    ],
)
def test_a_fleet_that_cannot_be_founded_leaves_nothing(arguments, complaint, tmp_path):
    with pytest.raises(RescindError, match=complaint):
        Coordinator.create(tmp_path / "fleet", **arguments)
    assert list(tmp_path.iterdir()) == []


def test_a_device_and_a_class_leave_with_nobody_online(forest):
    stop_all(forest)
    trees = forest.model.encoder

    left = forest.forget(["d0"]).removal
    assert (left.strength, left.forgetting_shown, left.notes) == ("exact", True, [])
    assert_it_is_what_the_rows_give(forest, ["d1", "d2", "d3"])

    before = detected(forest, "Flood")
    assert forest.forget_class("Scan").removal.forgetting_shown
    assert_it_is_what_the_rows_give(forest, ["d1", "d2", "d3"])
    assert detected(forest, "Flood") > before - 5
    assert forest.model.encoder == trees


def what_stays(fleet):
    """All that the coordinator has of the model. The two fleets' secrets are alike."""
    meta = "SELECT key, record FROM meta WHERE key = 'total statistics' OR key LIKE 'earlier%'"
    ledger, execute = fleet.store.ledger, fleet.store.database.execute
    sheets = [
        msgspec.msgpack.decode(record)
        for table in ("sheets", "earlier_sheets")
        for (record,) in execute(f"SELECT record FROM {table} ORDER BY key")
    ]
    for sheet in sheets:  # a statement has a time, and commitments that only its salts open
        (sheet["signed"] or {}).pop("statement", None)
    entries = execute("SELECT * FROM entries ORDER BY 1, 2")
    stays = [fleet.model.parts, ledger.base, sorted(ledger.lineage), execute(meta), entries, sheets]
    return [sha256(msgspec.msgpack.encode(each, order="sorted")) for each in stays]


def _without_device(fleet, rows):
    stop_all(fleet)
    return fleet.forget(["d0"])


def _without_class(fleet, rows):
    fleet.stop("d0")
    return fleet.forget_class("Scan")


def _without_own_rows(fleet, rows):
    stop_all(fleet)
    number = fleet.intake.forget_own(b"".join(digests(rows, fleet.store.config.secret)))
    fleet.settle()
    return fleet.store.requests[number]


REMOVALS = {
    "device": _without_device,
    "rows": lambda fleet, rows: fleet.withdraw("d0", rows),
    "class": _without_class,
    "own": _without_own_rows,
}


@pytest.mark.parametrize("scope", REMOVALS)
@given(seed=st.integers(1, 1000), size=st.integers(30, 200))
@settings(max_examples=2, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_nothing_that_stays_depends_on_the_rows_that_left(scope, small_trees, tmp_path, seed, size):
    others = [rows[rows.labels != "Scan"] for rows in SITES[:3]]

    def history(variant):
        random = np.random.default_rng([seed, variant])
        rows = SPLIT.test[random.permutation(len(SPLIT.test))[: size + 20 * variant]]
        if scope == "class":
            rows = Flows(rows.numbers, rows.words, np.full(len(rows), "Scan", object))
        kept = [others[0]] * (scope != "device")
        leaver = others[0] if scope == "own" else Flows.concatenate([*kept, rows])
        own = rows if scope == "own" else None
        with closing(forest_fleet(tmp_path, [leaver, *others[1:]], own, seed)) as fleet:
            assert fleet.train().state == "published"
            before = fleet.model.parts
            assert REMOVALS[scope](fleet, rows).removal.forgetting_shown
            return before, what_stays(fleet)

    (before, stays), (other_before, other_stays) = history(0), history(1)

    assert before != other_before
    assert stays == other_stays


def test_withdrawals_share_a_release_and_cost_absent_and_paused_sites_nothing(forest):
    operator(forest).revoke("d2")
    operator(forest).pause("d1")
    forest.stop("d3")
    version = forest.model.version

    numbers = [forest.ask_to_withdraw(f"d{n}", SPLIT.devices[n][:9]) for n in (0, 1)]
    forest.settle()

    released = {forest.store.requests[number].removal.after.version for number in numbers}
    assert released == {version._replace(sequence=version.sequence + 1)}
    operator(forest).resume("d1")
    assert_it_is_what_the_rows_give(forest, forest.devices)


REMOVALS_AFTER_A_HOLD = {
    "rows": lambda fleet: fleet.withdraw("d0", SPLIT.devices[0][:1]),
    "class": lambda fleet: fleet.forget_class("Botnet"),
    "erasure": lambda fleet: operator(fleet).erase([HOST], wait=False),
}


@pytest.mark.parametrize("removal", REMOVALS_AFTER_A_HOLD)
@pytest.mark.parametrize("poison", ["new rows", "new labels"])
def test_no_removal_releases_what_the_gate_has_held(forest, removal, poison):
    forest.add("d0", placed(SPLIT.devices[0][:1], HOST))
    floods, before = SPLIT.test[SPLIT.test.labels == "Flood"], detected(forest, "Flood")
    if poison == "new rows":
        benign = Flows(floods.numbers, floods.words, np.full(len(floods), "Benign", object))
        forest.add("d0", Flows.concatenate([benign] * 20))
    else:
        for name, rows in zip(forest.devices, SPLIT.devices, strict=True):
            device = Device(forest.devices[name].folder)
            found = device.score(records(rows[rows.labels == "Flood"]))
            device.label([each.id for each in found], "Benign")
    forest.train(hold=True)

    REMOVALS_AFTER_A_HOLD[removal](forest)
    forest.settle()

    assert forest.store.release.cause == "request 1"
    assert before > 80
    assert detected(forest, "Flood") > before - 5
    assert not forest.store.left_out
    forest.train(hold=True)
    forest.promote()
    assert detected(forest, "Flood") < 30  # so it was poison


def test_a_recount_in_which_a_count_rose_is_refused_and_a_run_follows(forest):
    class Smuggler(Worker):
        def tally(self, model, step, excluded):
            return super().tally(model, replace(step, recount=False), excluded)

    forest.start("d0", Smuggler)
    forest.add("d0", SPLIT.test[:50])

    removal = forest.withdraw("d0", SPLIT.devices[0][:1]).removal

    assert removal.settings["devices_counted_again"] == 0
    assert forest.service.dispatcher.channel.drops["implausible"] == 1
    assert forest.store.release.cause == "training run 2"


def test_a_run_takes_whoever_is_there_and_keeps_the_others(forest):
    for name in ("d1", "d2", "d3"):
        forest.stop(name)
    forest.add("d0", SPLIT.coordinator)
    operator(forest).schedule("1h")
    forest.store.schedule = replace(forest.store.schedule, due=now())
    forest.settle()

    assert forest.store.release.cause == "training run 2"
    assert_it_is_what_the_rows_give(forest, forest.devices)


def test_a_run_from_scratch_names_who_is_left_out_until_they_return(forest):
    forest.stop("d1")
    run = forest.train(from_scratch=True, hold=True)
    forest.promote()

    assert "What d1 taught is left out" in run.note
    assert operator(forest).status().not_in_model == ["d1"]

    forest.start("d1")
    forest.settle()
    assert_it_is_what_the_rows_give(forest, forest.devices)


def test_unchanged_rows_give_the_same_model_and_little_traffic(forest):
    digest, carried = forest.model.digest, forest.broker.bytes_carried
    stored = forest.store.ledger.statistics(forest.store.ledger.draft()).values()
    carried_at_first = sum(len(owned.packed.gaps + owned.packed.counts) for owned in stored)

    forest.train()

    assert forest.model.digest == digest
    assert forest.broker.bytes_carried - carried < carried_at_first / 5


def test_own_rows_grow_trees_only_from_scratch_and_take_them_along(forest):
    def own_rows_counted():
        ledger = forest.store.ledger
        owned = ledger.statistics_of(ledger.draft(), HOUSE)
        return sum(owned.packed.rows) if owned else 0

    first, later = records(SPLIT.coordinator[:300]), records(SPLIT.coordinator[300:])
    operator(forest).add_rows(first)
    for from_scratch, trees in ((False, 18), (True, 18 + 4)):
        forest.train(from_scratch=from_scratch, hold=True)
        forest.promote()
        assert (forest.model.encoder.width, own_rows_counted() > 200) == (trees, True)
    splits = pieces(forest.model.encoder.forest.splits)
    operator(forest).add_rows(later)
    stop_all(forest)

    forest.intake.forget_own(own_rows.digests_in(forest.store, first))
    forest.settle()

    assert forest.store.requests[1].removal.settings["trees_dropped"] == 4
    assert own_rows_counted() == 0  # the later ones wait for a run
    assert "fleet" not in holders(forest, splits)
    assert_it_is_what_the_rows_give(forest, forest.devices)


def test_a_removal_is_right_after_a_new_class_a_rollback_and_a_restore(forest, tmp_path):
    operator(forest).add_class("Novel")
    forest.settle()
    forest.add(
        "d0",
        Flows(SPLIT.test.numbers * 50, SPLIT.test.words, np.full(len(SPLIT.test), "Novel", object)),
    )
    assert forest.train().state == "published"
    operator(forest).rollback()
    operator(forest).backup(tmp_path / "backup")
    forest.forget(["d0"])
    digest = forest.model.digest
    assert_it_is_what_the_rows_give(forest, ["d1", "d2", "d3"])

    with closing(restored(forest, tmp_path / "backup")) as again:
        assert again.model.digest == digest
