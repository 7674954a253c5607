"""The method `exact`: a forest ends as that of a fleet that never had the data."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from coordinator import Coordinator
from coordinator.models.forest.solving import by_cholesky
from coordinator.store.ledger import FULL_WEIGHT, HOUSE, OwnerStatistics
from edge_sdk.agent.worker import Worker
from protocol.errors import RescindError
from protocol.model import ridge
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes
from protocol.model.statistics import Statistics
from protocol.wire.steps import Tallied
from tests.coordinator.probes import assert_ledger_adds_up, exact_fleet, holders, logits_of, pieces
from tests.support import DATASET, SPLIT

HEAD = ridge.Head(ridge=2, tilt=0.3)
NAMES = ["d0", "d1", "d2"]
POOL = Flows.concatenate(SPLIT.devices)
ATTACKS = [n for i, n in enumerate(DATASET.classes.names) if i not in DATASET.classes.benign]


def statistics_of(fleet):
    """By device and class name, since a fresh fleet numbers both differently."""
    owners = {m.pseudonym: m.name for m in fleet.store.members.values()} | {HOUSE: HOUSE}
    named = {}
    for owner, owned in fleet.store.ledger.statistics(fleet.store.ledger.draft()).items():
        statistics = owned.packed.unpack()
        labels, *leaves = statistics.places(fleet.model.encoder.leaves)
        for label in np.unique(labels):
            cells = np.stack([*leaves, statistics.counts])[:, labels == label]
            named[owners[owner], fleet.model.classes.names[label]] = cells.tobytes()
    return named


def catch_up(fleet):
    """Whatever the gate would say of so few rows."""
    fleet.train(hold=True)
    fleet.promote()


@pytest.fixture(autouse=True)
def _all_rows_train(monkeypatch, small_trees):
    """Which rows a device holds back depends on its key, and so differs between two fleets."""
    monkeypatch.setattr("edge_sdk.store.rows._HELD_OUT_BELOW", 0)


devices, batches = st.sampled_from(NAMES), st.integers(0, 5)
actions = st.one_of(
    st.tuples(st.just("add"), devices, batches),
    st.tuples(st.just("add"), devices, batches),
    st.tuples(st.just("rows"), devices, st.integers(2, 4)),
    st.tuples(st.sampled_from(["offline", "withdraw"]), devices, st.none()),
    st.tuples(st.just("class"), st.sampled_from(ATTACKS[:2]), st.none()),
)


@given(st.lists(actions, min_size=3, max_size=8))
@example(
    [("add", "d0", 0), ("add", "d1", 1), ("add", "d2", 1), ("add", "d0", 2), ("rows", "d0", 3),
     ("class", ATTACKS[0], None), ("add", "d1", 3), ("offline", "d2", None), ("rows", "d1", 2)]
)  # fmt: skip
@settings(max_examples=4, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_any_history_ends_as_a_fleet_that_never_had_the_data(tmp_path_factory, history):
    root, held, gone, forgotten = tmp_path_factory.mktemp("exact"), {}, set(), []
    with closing(exact_fleet(root)) as fleet:
        for action, name, number in [("add", "keeper", 0), *history]:
            if action == "add" and name not in gone:
                rows = np.arange(number, len(POOL), 7)
                rows = rows[~np.isin(POOL.labels[rows], forgotten)]
                (fleet.add if name in held else fleet.join)(name, POOL[rows])
                held[name] = np.union1d(held.get(name, rows), rows)
                catch_up(fleet)
            elif action == "rows" and len(held.get(name, ())):
                assert fleet.withdraw(name, POOL[held[name][::number]]).removal.method == "exact"
                held[name] = np.setdiff1d(held[name], held[name][::number])
            elif action in ("offline", "withdraw") and name in held:
                if action == "offline":
                    fleet.stop(name)
                request = fleet.forget([name]) if action == "offline" else fleet.withdraw(name)
                assert request.removal.forgetting_shown
                gone.add(name)
                del held[name]
            elif action == "class" and name not in forgotten:
                assert fleet.forget_class(name).removal.strength == "exact"
                forgotten.append(name)
                held = {key: rows[POOL.labels[rows] != name] for key, rows in held.items()}
        assert_ledger_adds_up(fleet)
        if forgotten:  # the coordinator's trees went with the class
            fleet.train(from_scratch=True, hold=True)
            fleet.promote()

        with closing(exact_fleet(root, forgotten)) as fresh:
            for name in sorted(held, reverse=True):
                fresh.join(name, POOL[held[name]])
            catch_up(fresh)

            assert statistics_of(fleet) == statistics_of(fresh)
            assert logits_of(fleet) == logits_of(fresh)


@pytest.fixture
def fleet(tmp_path):
    with closing(exact_fleet(tmp_path)) as created:
        for name, rows in zip(NAMES, SPLIT.devices, strict=False):
            created.join(name, rows)
        catch_up(created)
        yield created


def packed_of(fleet, name):
    owned = fleet.store.ledger.statistics(fleet.store.ledger.draft())
    return owned[fleet.store.members[name].pseudonym].packed


def test_the_head_is_the_ridge_solution_on_the_rows_themselves():
    random = np.random.default_rng(1)
    leaves = random.integers(4, size=(200, 3)) + 4 * np.arange(3)
    labels = random.choice(3, 200, p=[0.7, 0.25, 0.05])
    by_class = ([(leaves[labels == c], np.ones((labels == c).sum(), int))] for c in range(3))

    totals = Statistics.count(by_class, 12) * FULL_WEIGHT
    table = HEAD.solve(totals, np.ones(12, bool), Classes(["a", "b", "c"], [0]), 3, by_cholesky)

    features, weights = (
        np.eye(12)[leaves].sum(axis=1),
        np.bincount(labels)[labels] ** -HEAD.tilt,
    )
    weighted = features.T * weights / weights.mean()
    gram = weighted @ features + HEAD.ridge * np.eye(12)
    expected = ridge.SHARPNESS * np.linalg.solve(gram, weighted @ np.eye(3)[labels])
    np.testing.assert_allclose(table.reshape(12, 3), expected, atol=1e-3)


def test_after_the_first_time_only_changes_travel(fleet):
    replies = []

    class Watched(Worker):
        def tally(self, *arguments):
            replies.append(super().tally(*arguments))
            return replies[-1]

    fleet.stop("d0")
    fleet.start("d0", Watched)
    catch_up(fleet)
    fleet.add("d0", SPLIT.test[:1])
    catch_up(fleet)

    pairs = fleet.model.encoder.width * (fleet.model.encoder.width + 1) // 2
    assert [(reply.is_change, sum(reply.packed.rows), reply.packed.size) for reply in replies] == [
        (True, 0, 0),
        (True, 1, pairs),
    ]


def test_removed_statistics_leave_no_bytes(fleet):
    whole, rows = (pieces(packed_of(fleet, name).gaps[200:]) for name in ("d0", "d1"))
    assert (holders(fleet, whole), holders(fleet, rows)) == (["fleet"], ["fleet"])

    fleet.forget(["d0"])
    fleet.withdraw("d1", SPLIT.devices[1][::2])

    assert holders(fleet, whole + rows) == []


def test_rows_are_removed_although_their_device_goes_offline(fleet):
    old = pieces(packed_of(fleet, "d0").gaps[200:])
    number = fleet.ask_to_withdraw("d0", SPLIT.devices[0][::2])
    fleet.stop("d0")
    fleet.settle()

    assert (
        "All that 1 staying device(s) had taught left too"
        in fleet.store.requests[number].removal.notes[0]
    )
    assert "d0" not in {name for name, _ in statistics_of(fleet)}
    fleet.start("d0")
    fleet.settle()
    assert holders(fleet, old) == []
    assert sum(packed_of(fleet, "d0").rows) == len(SPLIT.devices[0]) // 2


def test_a_removal_that_keeps_the_statistics_is_refused(fleet, monkeypatch):
    monkeypatch.setattr("coordinator.unlearning.exact.solve", lambda env, draft: None)

    request = fleet.forget(["d0"])

    assert request.state == "failed"
    assert "provenance failed" in request.activity


def test_impossible_statistics_are_dropped_and_the_last_good_ones_stay(fleet):
    class Boastful(Worker):
        def tally(self, *arguments):
            honest = before.unpack()
            return Tallied(dataclasses.replace(honest, rows=honest.rows * 2).pack(), False, 1)

    before = packed_of(fleet, "d0")
    fleet.stop("d0")
    fleet.start("d0", Boastful)

    catch_up(fleet)

    assert fleet.service.dispatcher.channel.drops["implausible"] == 1
    assert packed_of(fleet, "d0") == before


def test_a_device_weighs_no_more_than_30000_rows(fleet):
    own, honest = (packed_of(fleet, name).unpack() for name in ("d1", "d0"))
    model = fleet.model

    def solved(claimed):
        times = claimed // int(honest.rows.sum())
        loud = OwnerStatistics("d0", "", (honest * times).pack())
        totals, every_leaf = (
            own * FULL_WEIGHT + loud.weighted(),
            np.ones(model.encoder.leaves, bool),
        )
        return HEAD.solve(totals, every_leaf, model.classes, model.encoder.width, by_cholesky)

    assert (
        np.abs(solved(3_000_000) - solved(30_000)).max()
        < 0.1 * np.abs(solved(3_000) - solved(30_000)).max()
    )


def test_rounds_and_other_methods_are_refused(fleet):
    coordinator = Coordinator(fleet.store.folder)

    with pytest.raises(RescindError, match="solved in one round"):
        coordinator.train(rounds=5, wait=False)
    with pytest.raises(RescindError, match="use auto, exact"):
        coordinator.forget(devices=["d0"], method="subtract", wait=False)
