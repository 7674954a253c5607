"""Gradient rounds: where they fall in a run, what they are for, and how they are booked."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest

from benchmarks.simulator import Simulator, unaudited
from coordinator.incidents import trials
from coordinator.models import family_of
from coordinator.store.ledger import Draft
from coordinator.store.queries import Trial
from coordinator.training import fedavg
from coordinator.training.aggregation import Contribution, clipped_gradients, gradient_shares
from coordinator.training.learning_rates import training_schedule
from coordinator.training.metrics import predictions_on
from coordinator.unlearning import repair
from coordinator.unlearning.registry import METHODS
from edge_sdk.agent.worker import Worker
from edge_sdk.common.learning.runtime import runtime_for
from protocol.model.encoder import Flows
from protocol.model.tensors import Tensor
from protocol.wire.steps import Cell, Scores
from tests.coordinator.probes import assert_ledger_adds_up
from tests.support import DATASET, OWN_ROWS, RECIPE, SPLIT

EDGE = family_of("edge").recipe("edge")


@pytest.mark.parametrize(
    ("rounds", "earlier", "local"),
    [(50, 0, 20), (50, 50, 20), (80, 0, 50), (8, 0, 8), (25, 0, 20), (25, 16, 4), (5, 50, 0)],
)
def test_local_steps_come_first_and_a_short_further_run_has_none(rounds, earlier, local):
    kinds = [each.gradient for each in training_schedule(EDGE, rounds, earlier)]
    assert kinds == [False] * local + [True] * (rounds - local)


def test_a_fleet_that_was_founded_without_them_never_has_any():
    assert not any(each.gradient for each in training_schedule(RECIPE, 60, earlier=99))


def test_what_devices_get_moves_with_momentum_though_each_step_is_booked_at_once():
    draft, random = Draft(np.zeros(6, np.int64), None, set()), np.random.default_rng(0)
    velocity, expected = np.zeros(6), np.zeros(6)
    for _ in range(5):
        parts = random.normal(size=(3, 6)).astype(np.float32)
        deltas = np.array(list(fedavg.scaled(draft, parts.copy, rate=0.1)))
        draft.book("all", deltas.sum(axis=0))
        velocity = 0.5 * velocity + 0.5 * deltas.sum(axis=0)
        expected += velocity

        assert deltas / parts == pytest.approx(np.tile(deltas[0] / parts[0], (3, 1)), rel=1e-5)
        assert fedavg.weights_to_send(draft) == pytest.approx(expected, abs=1e-6)


def test_shares_are_those_of_all_rows_in_one_place_and_one_gradient_is_bounded():
    assert gradient_shares([np.array([300, 0]), np.array([100, 100])], 0.5) == [0.5, 0.5]
    lengths = (1, 1, 2, 1e4)
    sent = [
        Contribution.checked(Tensor.encode(np.float32([n]), "float32"), 1, b"") for n in lengths
    ]
    parts = clipped_gradients(np.float32([1]), sent, [0.2] * 5)
    assert [5 * part[0] for part in parts] == pytest.approx([1, 1, 1, 2, 3])


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    """Each attack is at one site alone, and the coordinator has rows of only one."""
    own = dataclasses.replace(DATASET, flows=OWN_ROWS[np.isin(OWN_ROWS.labels, ["Benign", "Scan"])])
    folder, pool = tmp_path_factory.mktemp("apart"), Flows.concatenate(SPLIT.devices)
    with closing(Simulator.create(folder, own, seed=1, recipe=RECIPE)) as fleet:
        for name in DATASET.classes.names:
            fleet.join(name.lower(), pool[pool.labels == name])
        fleet.change_recipe(rounds=30, gradient_rounds=20)
        fleet.train(10, hold=True)  # local rounds, in which each site leaves a clear trace
        fleet.promote()
    return folder


@pytest.mark.long
def test_they_teach_what_local_steps_cannot_and_a_removal_keeps_it(apart, tmp_path):
    def trained(name, **recipe):
        fleet = Simulator.copy_of(apart, tmp_path / name, seed=1)
        fleet.change_recipe(**recipe)
        fleet.train(20, hold=True)
        fleet.promote()
        return closing(fleet)

    def macro_f1(fleet, without=""):
        return predictions_on(fleet.model, SPLIT.test[SPLIT.test.labels != without]).macro_f1()

    with trained("local", gradient_rounds=0, local_steps=10) as local, trained("both") as fleet:
        assert macro_f1(fleet) > macro_f1(local) + 10
        before = macro_f1(fleet, without="Flood")

        removal = fleet.forget(["flood"], method="subtract").removal

        assert removal.forgetting_shown
        assert macro_f1(fleet, without="Flood") > before - 3
        assert_ledger_adds_up(fleet)


def test_rows_like_the_sites_allow_local_steps_in_a_recovery(fleet):
    fleet.change_recipe(rounds=20, gradient_rounds=10)
    env, draft = fleet.service.env, fleet.store.ledger.draft()

    kinds = [each.gradient for each in repair.recovery_schedule(env, draft)]

    assert kinds == [False] * 2 + [True] * 4


def test_where_sites_differ_a_withdrawal_is_retrained_and_nobody_is_called_a_cheat(apart, tmp_path):
    with closing(Simulator.copy_of(apart, tmp_path / "fleet", seed=1)) as fleet:
        fleet.change_recipe(rounds=4, gradient_rounds=2)
        env, draft = fleet.service.env, fleet.store.ledger.draft()
        assert [each.gradient for each in repair.recovery_schedule(env, draft)] == [True] * 4
        draft.book("house", -draft.weights)
        with pytest.raises(repair.BeyondRepair):
            repair.recovery_schedule(env, draft)

        skipped = fleet.withdraw("botnet").attempts[0]

    assert skipped.method == "arfu"
    assert skipped.refusal == "skipped, because the coordinator's rows are unlike the sites'"


def test_a_trial_retrains_where_the_removal_would(apart, tmp_path, monkeypatch):
    monkeypatch.setattr(repair, "loss_at_sites", lambda env, draft: 50)
    with closing(Simulator.copy_of(apart, tmp_path / "fleet", seed=1)) as fleet:
        fleet.change_recipe(rounds=4, gradient_rounds=2)
        trial, before = Trial(["flood"], ["subtract"]), fleet.model.digest

        trials.carry_out(fleet.store, fleet.service.env, METHODS, trial)

        assert (trial.failure, trial.method, fleet.model.digest) == ("", "retrain", before)
        assert fleet.store.ledger.owners("draft") == []
        assert fleet.forget(["flood"]).removal.strength == "exact"


def test_one_sites_scores_send_a_removal_on_to_a_retraining_that_they_cannot_stop(hasty):
    class Objecting(Worker):
        def evaluate(self, model, step, excluded):
            attack = model.classes.names.index("Scan")
            return Scores([Cell(attack, attack, model.classes.benign[0], 100)])

    fleet = hasty()
    fleet.stop("d1")
    fleet.start("d1", Objecting)

    request = fleet.forget(["d0"])

    assert request.attempts[-1].refusal == "The sites find it clearly worse."
    assert (request.state, request.removal.method) == ("deployed", "retrain")


def test_a_run_makes_up_for_a_recovery_that_nobody_was_online_for(hasty):
    fleet = hasty(methods=METHODS | {"subtract": unaudited(METHODS["subtract"])})
    fleet.change_recipe(rounds=2, gradient_rounds=2)
    for name in list(fleet.agents):
        fleet.stop(name)
    assert fleet.forget(["d0"], compromised=True).removal.settings["recovery_rounds"] == 0
    earlier = len(fleet.store.runs)

    for name in ("d1", "d2", "d3"):
        fleet.start(name)
    fleet.settle()

    assert len(fleet.store.runs) == earlier + 1


@pytest.mark.long
def test_a_retraining_that_the_sites_prefer_is_no_wreck(apart, tmp_path):
    """The coordinator's rows call scans what the sites, with many more of them, call benign."""
    with closing(Simulator.copy_of(apart, tmp_path / "copy", seed=1)) as fleet:
        scans = OWN_ROWS[OWN_ROWS.labels == "Scan"]
        scans.labels[:] = "Benign"
        for name in ("scan", "benign"):
            fleet.reimage(name, scans)
        fleet.join("idle", scans[:0])

        removal = fleet.forget(["idle"], method="retrain").removal

        assert removal.settings["rounds"] == 30
        (at_home,) = (check.figures for check in removal.checks if check.name == "utility")
        assert at_home["macro_f1_after"] < 70


def test_a_forgotten_class_cannot_win_again_on_any_input(fleet):
    fleet.forget_class("Scan")
    fleet.train(1, hold=True)
    fleet.promote()

    model, scan = fleet.model, fleet.model.classes.names.index("Scan")
    anything = np.random.default_rng(0).uniform(-1, 1, (2000, model.encoder.width))
    inputs = np.vstack([anything, model.encoder.encode(SPLIT.test)]).astype(np.float32)
    logits, _ = runtime_for(model.graphs).predict(model.weights, inputs)
    assert (logits[:, scan] < logits[:, model.classes.live].mean(axis=1) - 9).all()
    assert_ledger_adds_up(fleet)
