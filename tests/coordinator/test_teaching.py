"""The coordinator's own rows, new classes, the false-alarm budget and a user's own method."""

import os

import numpy as np
import pytest

from coordinator import Coordinator, RescindError
from coordinator.data.dataset import write_flows
from coordinator.demo.datasets import synthetic_dataset
from coordinator.requests.intake import Intake
from coordinator.training.metrics import predictions_on
from coordinator.unlearning.custom import custom
from coordinator.unlearning.registry import METHODS, configured
from edge_sdk import verify
from edge_sdk.common.storage.layout import KEY_FILE
from tests.coordinator.probes import (
    assert_ledger_adds_up,
    exact_fleet,
    holders,
    operator,
    restored,
    rows_as_stored,
)
from tests.support import DATASET, OWN_ROWS, SPLIT

PRIVATE = SPLIT.coordinator[:60]


@pytest.fixture
def file(tmp_path):
    return lambda flows: write_flows(tmp_path / "rows.csv", DATASET.schema, flows)


@pytest.fixture
def exact(tmp_path):
    fleet = exact_fleet(tmp_path)
    fleet.join("d0", SPLIT.devices[0])
    fleet.train()
    yield fleet
    fleet.close()


def novel(count, seed):
    flows = synthetic_dataset(count, seed).flows
    flows.numbers[:, :6] += 1e4
    flows.labels[:] = "Novel"
    return flows


def test_added_rows_count_once_and_no_flow_is_on_both_sides(fleet, file):
    added = operator(fleet).add_rows(file(SPLIT.test))
    assert (added.rows, operator(fleet).add_rows(file(SPLIT.test)).rows) == (len(SPLIT.test), 0)
    operator(fleet).add_rows(file(PRIVATE), label="Flood", relabel=True)
    seed, validation = (fleet.store.own_rows[part].flows.numbers for part in ("seed", "validation"))
    assert {row.tobytes() for row in seed}.isdisjoint(row.tobytes() for row in validation)
    env = fleet.service.env
    assert len(env.seed_rows(fleet.model.encoder)) == len(seed) > len(OWN_ROWS) / 2


def test_removed_own_rows_leave_the_folder_the_encoder_and_the_model(hasty, file):
    fleet = hasty()
    before, needles = fleet.model, rows_as_stored(PRIVATE)
    assert operator(fleet).remove_rows(file(PRIVATE), dry_run=True).subjects == ["60 rows"]
    assert holders(fleet, needles) == ["fleet"]

    operator(fleet).remove_rows(file(PRIVATE), wait=False)
    fleet.settle()

    (request,) = operator(fleet).requests()
    assert verify(request.receipt, fleet.folder / "fleet" / KEY_FILE).forgetting_shown
    assert (request.removal.method, holders(fleet, needles)) == ("retrain", [])
    assert fleet.model.encoder != before.encoder
    assert "own/0" not in fleet.store.ledger.lineage
    assert_ledger_adds_up(fleet)


def test_removed_own_rows_come_back_only_on_purpose(exact, file):
    operator(exact).remove_rows(file(PRIVATE), wait=False)
    assert operator(exact).add_rows(file(PRIVATE), again=True).withdrawn == 60
    exact.settle()

    assert operator(exact).add_rows(file(PRIVATE)).withdrawn == 60
    assert operator(exact).add_rows(file(PRIVATE), again=True).rows == 60


def test_the_last_class_with_own_rows_stays(exact):
    for name, benign in (("Idle", True), ("Worm", False)):
        operator(exact).add_class(name, benign=benign)
    *others, last = DATASET.classes.names
    for name in others:
        operator(exact).forget(label=name, wait=False)

    with pytest.raises(RescindError, match="last class of which the coordinator has seed rows"):
        operator(exact).forget(label=last, wait=False)


def test_files_whose_names_are_not_utf8_found_and_back_up_a_fleet(tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    data = write_flows(odd.with_suffix(".csv"), DATASET.schema, SPLIT.coordinator)

    Coordinator.create(tmp_path / "fleet", data, model="exact", broker="embedded").backup(odd)

    assert odd.read_bytes().startswith(b"SQLite")


def test_rows_that_are_not_its_own_or_all_of_them_are_refused(fleet, file):
    for rows, cause in ((SPLIT.test, "holds none"), (OWN_ROWS, "under two classes")):
        with pytest.raises(RescindError, match=cause):
            operator(fleet).remove_rows(file(rows), wait=False)
    assert sum(each.own_rows for each in operator(fleet).classes()) == len(OWN_ROWS)


def test_the_exact_model_is_as_if_removed_own_rows_had_never_been_added(exact, file, tmp_path):
    def regrown(fleet):
        fleet.train(from_scratch=True, hold=True)
        fleet.promote()
        return fleet.model.digest

    never = regrown(exact)
    operator(exact).add_rows(file(SPLIT.test))
    assert regrown(exact) != never
    operator(exact).backup(tmp_path / "backup")

    operator(exact).remove_rows(file(SPLIT.test), wait=False)
    exact.settle()
    assert "grows them again" in operator(exact).status().model_advice
    assert regrown(exact) == never

    again = restored(exact, tmp_path / "backup")
    assert (regrown(again), holders(again, rows_as_stored(SPLIT.test))) == (never, [])
    again.close()


@pytest.mark.parametrize("model", ["fleet", "exact"])
def test_a_new_class_changes_no_answer_and_is_then_learned(request, model, file):
    fleet = request.getfixturevalue(model)
    before = predictions_on(fleet.model, SPLIT.test).predicted
    operator(fleet).add_class(" Novel ")
    fleet.settle()
    assert_ledger_adds_up(fleet)
    np.testing.assert_array_equal(
        predictions_on(fleet.devices["d0"].model(), SPLIT.test).predicted, before
    )

    operator(fleet).add_rows(file(novel(100, seed=5)))
    fleet.add("d0", novel(200, seed=6))
    assert fleet.train(1 if model == "exact" else 10).state == "published"
    assert predictions_on(fleet.model, novel(100, seed=7)).accuracy() > 90
    assert fleet.forget(["d0"]).removal.forgetting_shown
    with pytest.raises(RescindError, match="NOVEL is a class"):
        operator(fleet).add_class("NOVEL")


def test_a_budget_holds_on_new_flows_and_for_later_models(exact):
    unseen = synthetic_dataset(4000, seed=9).flows
    assert predictions_on(exact.model, unseen).false_alarms() < 12
    assert 15 < operator(exact).limit_false_alarms(20).false_alarms <= 20
    exact.forget(["d0"])
    assert 15 < operator(exact).status().model.false_alarms <= 20
    assert predictions_on(exact.model, unseen).false_alarms() == pytest.approx(20, abs=8)
    for percent, cause in ((0.01, "9,999 distinct benign"), (100, "between"), (np.nan, "between")):
        with pytest.raises(RescindError, match=cause):
            operator(exact).limit_false_alarms(percent)
    operator(exact).limit_false_alarms(None)
    assert exact.model.description.threshold is None


@pytest.mark.parametrize(
    ("unlearn", "refusal"),
    [
        (lambda bench: bench.train(bench.weights, 1e-4, 1), "canaries failed"),
        (lambda bench: bench.weights[1:], "no vector of"),
        (None, "was not given this method"),
    ],
)
def test_a_users_method_that_does_not_forget_is_escalated(hasty, unlearn, refusal):
    fleet = hasty(methods=METHODS | ({"mine": custom("mine", unlearn)} if unlearn else {}))
    fleet.intake = Intake(
        fleet.store, fleet.intake.entropy, methods=configured(own={"mine": unlearn})
    )
    request = fleet.forget(["d0"], method="mine")
    assert refusal in request.attempts[0].refusal
    assert request.removal.method != "mine"
    assert_ledger_adds_up(fleet)


def test_a_users_method_cannot_take_the_name_of_one_of_ours(fleet):
    with pytest.raises(RescindError, match="cannot name a method"):
        Coordinator(fleet.folder / "fleet", methods={"retrain": lambda bench: bench.weights})
