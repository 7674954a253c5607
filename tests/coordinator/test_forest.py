"""The `forest`: sites grow its trees, and nothing that stays depends on data that has left."""

from contextlib import closing

import msgspec
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from coordinator import Coordinator, RescindError
from coordinator.models.forest import site_trees, solving
from coordinator.requests import own_rows
from coordinator.store.ledger import HOUSE, Draft, OwnerStatistics
from coordinator.store.own_rows import digests
from coordinator.training.metrics import predictions_on
from edge_sdk.agent import forest as on_device
from edge_sdk.agent.worker import Worker
from edge_sdk.common.readers import connections
from protocol.model.encoder import Flows
from protocol.model.statistics import Statistics
from protocol.model.trees import TREES, Split, Tree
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
from tests.support import DATASET, SPLIT

SITES = [rows[:150] for rows in SPLIT.devices]


def macro_f1(fleet):
    return predictions_on(fleet.model, SPLIT.test).among(fleet.model.classes.live).macro_f1()


def growers(fleet):
    names = {
        member.source: member.name for member in fleet.store.members.values() if member.canaries
    }
    sources = (
        source for owned in fleet.store.ledger.base.trees if owned for source in owned.sources
    )
    return sorted({names.get(source, source) for source in sources if "class" not in source})


def assert_it_is_what_the_rows_give(fleet, names):
    """Counted afresh from the devices' folders, under the trees that are left."""
    model, base = fleet.model, fleet.store.ledger.base
    step, classes = Tally(b"", model.encoder, training_only=True), model.classes
    counted = {
        fleet.store.members[name].pseudonym: on_device.tally(
            fleet.devices[name], model, step, classes.masked
        ).packed
        for name in names
    }
    stored = fleet.store.ledger.statistics(fleet.store.ledger.draft())
    assert {owner: owned.packed.unpack().digest() for owner, owned in stored.items()} == {
        owner: packed.unpack().digest() for owner, packed in counted.items()
    }
    first, *others = (
        OwnerStatistics(owner, "", each).weighted() for owner, each in counted.items()
    )
    solving.solve_from(
        Statistics.total(first, others), draft := Draft.from_base(base), base, classes
    )
    assert draft.weights.astype(np.float16).tobytes() == model.weights.astype(np.float16).tobytes()
    assert model.familiar == draft.familiar
    assert_ledger_adds_up(fleet)


def test_a_fleet_without_rows_raises_no_alert_until_its_sites_have_taught_it(small_trees, tmp_path):
    with closing(forest_fleet(tmp_path, SPLIT.devices)) as fleet:
        assert predictions_on(fleet.model, SPLIT.test).called_benign() == 100
        assert "DETECTS NOTHING" in operator(fleet).status().model_advice

        assert fleet.train().state == "published"

        assert macro_f1(fleet) > 75
        assert growers(fleet) == ["d0", "d1", "d2", "d3"]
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


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({}, "--classes"),
        ({"classes": "Scan"}, "as a list"),
        ({"classes": ["benign"]}, "needs an attack class"),
        ({"classes": ["Scan", "a\nb"]}, "printable"),
        ({"classes": ["Scan"], "model": "exact"}, "needs rows"),
        ({"classes": ["Scan"], "label": "type"}, "need --data"),
        ({"classes": [f"attack {n}" for n in range(300)]}, "up to 227 classes"),
    ],
)
def test_a_fleet_that_cannot_be_founded_leaves_nothing(arguments, complaint, tmp_path):
    with pytest.raises(RescindError, match=complaint):
        Coordinator.create(tmp_path / "fleet", **arguments)
    assert list(tmp_path.iterdir()) == []


def test_every_removal_works_with_no_device_online(small_trees, tmp_path):
    sites = [SITES[0], *(rows[rows.labels != "Scan"] for rows in SITES[1:])]
    with closing(forest_fleet(tmp_path, sites)) as fleet:
        fleet.train()
        trees = pieces(msgspec.msgpack.encode(fleet.store.ledger.base.trees[0].tree), 20)
        (first,) = (
            m.name
            for m in fleet.store.members.values()
            if m.source in fleet.store.ledger.base.trees[0].sources
        )
        assert "fleet" in holders(fleet, trees)
        stop_all(fleet)

        left = fleet.forget([first]).removal

        assert (left.strength, left.forgetting_shown) == ("exact", True)
        assert left.settings["trees_dropped"] == 8
        assert "fleet" not in holders(fleet, trees)
        staying = sorted(set(fleet.devices) - {first})
        assert growers(fleet) == staying
        assert_it_is_what_the_rows_give(fleet, staying)

        assert fleet.forget_class("Scan").removal.forgetting_shown

        assert growers(fleet) == sorted(set(staying) - {"d0"})
        assert_it_is_what_the_rows_give(fleet, staying)


def what_stays(fleet):
    """All that the coordinator has of the model. The two fleets' secrets are alike."""
    meta = "SELECT key, record FROM meta WHERE key IN ('totals') OR key LIKE 'earlier%'"
    ledger, execute = fleet.store.ledger, fleet.store.database.execute
    tables = [
        execute(f"SELECT * FROM {t} ORDER BY 1, 2") for t in ("sheets", "earlier_sheets", "entries")
    ]
    return fleet.model.parts, ledger.base, ledger.lineage, execute(meta), tables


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
            assert site_trees.standing(fleet.store.ledger.base)
            return before, what_stays(fleet)

    (before, stays), (other_before, other_stays) = history(0), history(1)

    assert before != other_before
    assert stays == other_stays


def test_a_class_that_every_tree_saw_leaves_a_new_forest(forest):
    before = macro_f1(forest)

    removal = forest.forget_class("Flood").removal

    assert removal.settings == {"devices_counted_again": 4, "trees_dropped": TREES}
    assert macro_f1(forest) > before - 5
    assert_it_is_what_the_rows_give(forest, forest.devices)


def test_a_forest_that_lost_every_tree_says_so_and_trains_once_devices_return(forest):
    stop_all(forest)

    removal = forest.forget_class("Flood").removal

    assert "DETECTS NOTHING" in removal.notes[0]
    assert predictions_on(forest.model, SPLIT.test).called_benign() == 100
    for name in forest.devices:
        forest.start(name)
    forest.settle()
    assert macro_f1(forest) > 75
    assert not forest.store.owes_training


def test_an_offline_device_keeps_its_part_unless_the_operator_gives_it_up(forest):
    trees = forest.store.ledger.base.trees
    forest.stop("d1")
    forest.add("d0", SPLIT.coordinator)

    run = forest.train()

    assert run.state == "published"
    assert "No new trees were grown, since d1 could not count" in run.note
    assert forest.store.ledger.base.trees == trees
    assert_it_is_what_the_rows_give(forest, forest.devices)

    run = forest.train(from_scratch=True, hold=True)
    forest.promote()

    assert "What d1 taught is left out" in run.note
    assert operator(forest).status().not_in_model == ["d1"]


def test_a_device_that_fails_to_count_for_new_trees_keeps_its_part_too(forest):
    class Failing(Worker):
        def tally(self, model, step, excluded):
            raise MemoryError

    trees = forest.store.ledger.base.trees
    forest.start("d1", Failing)
    forest.add("d0", SPLIT.coordinator)

    assert "since d1 could not count" in forest.train().note
    assert forest.store.ledger.base.trees == trees
    assert_it_is_what_the_rows_give(forest, forest.devices)


def test_unchanged_rows_give_the_same_model_and_little_traffic(forest):
    digest, carried = forest.model.digest, forest.broker.bytes_carried

    forest.train()

    assert forest.model.digest == digest
    assert forest.broker.bytes_carried - carried < len(forest.model.to_bytes()) / 2


def test_the_places_of_a_device_with_a_bad_tree_go_to_the_others(small_trees, tmp_path):
    class Looping(Worker):
        def grow(self, *arguments):
            grown = super().grow(*arguments)
            return replace(grown, trees=[Tree([Split(0, 1, 0, 0)])] * len(grown.trees))

    with closing(forest_fleet(tmp_path, SITES)) as fleet:
        fleet.start("d2", Looping)

        assert fleet.train().state == "published"

        assert growers(fleet) == ["d0", "d1", "d3"]
        assert site_trees.standing(fleet.store.ledger.base) == TREES
        assert fleet.service.dispatcher.channel.drops["malformed"] == 1


def test_own_rows_are_one_more_site(forest, tmp_path):
    schema = DATASET.schema
    columns = [*schema.numeric, *schema.categorical, schema.label]
    rows = SPLIT.coordinator[:300]
    cells = zip(rows.numbers.tolist(), rows.words.tolist(), rows.labels, strict=True)
    records = [dict(zip(columns, [*a, *b, c], strict=True)) for a, b, c in cells]
    operator(forest).add_rows(records)

    forest.train(hold=True)
    forest.promote()

    assert growers(forest) == ["d0", "d1", "d2", "d3", "own/0"]
    assert operator(forest).status().model.is_validated
    forest.intake.forget_own(own_rows.digests_in(forest.store, records))
    forest.settle()
    assert growers(forest) == ["d0", "d1", "d2", "d3"]
    assert HOUSE not in forest.store.ledger.statistics(forest.store.ledger.draft())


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
