"""Withdrawals through `arfu`: honest ones, and devices that cheat or vanish."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from benchmarks.attacks import BadUnlearn, DormantBackdoor
from coordinator.demo.datasets import synthetic_dataset
from coordinator.demo.trigger import Trigger
from coordinator.requests import progress
from coordinator.unlearning.arfu import lira
from coordinator.unlearning.arfu.method import arfu
from coordinator.unlearning.arfu.profiles import PAPER
from coordinator.unlearning.registry import METHODS, configured
from edge_sdk.agent.worker import Worker
from protocol.errors import RescindError
from protocol.model.encoder import Flows
from protocol.model.tensors import Tensor
from protocol.receipts import receipt
from tests.coordinator.probes import HASTY, assert_ledger_adds_up, entry_of, verdicts
from tests.support import DATASET, SPLIT


def restart(fleet, name, worker):
    fleet.stop(name)
    fleet.start(name, worker)


def with_arfu(profile):
    return METHODS | {"arfu": arfu(profile)}


def assert_escalated_unharmed(fleet, request, cause):
    refused, *_ = request.removal.escalations
    assert refused.method == "arfu"
    assert cause in refused.refusal
    assert request.removal.method == "subtract"
    assert [r.cause for r in fleet.store.releases.values()][2:] == [f"request {request.number}"]
    assert_ledger_adds_up(fleet)


def test_an_honest_device_is_forgotten_and_the_receipt_holds_the_evidence(fleet):
    request = fleet.withdraw("d0")

    removal = receipt.verify(request.receipt, fleet.store.identity.public.signing)
    assert (removal.method, removal.escalations, removal.forgetting_shown) == ("arfu", [], True)
    assert verdicts(removal) == dict.fromkeys(("trajectory", "utility", "canaries"), "passed")
    assert {"membership", "belief"} <= {check.name for check in removal.checks}
    steering = removal.steering
    assert [watched.commitment.round for watched in steering.rounds] == [1, 2, 3, 4, 5]
    assert all(len(msgspec.msgpack.encode(w.commitment)) <= 256 for w in steering.rounds)
    rates = np.array(steering.head_rates)
    slowed = [rates[block, head] for block, head in steering.conflict_heads]
    assert sorted(slowed) == sorted(rates.ravel())[: rates.size // 4]
    assert entry_of(fleet, "d0") is None
    assert fleet.devices["d0"].state.removed
    assert_ledger_adds_up(fleet)


class Switcher(Worker):
    def reveal(self, step):
        opening = super().reveal(step)
        other = np.zeros(self.store.model().graphs.parameters, np.float32)
        return replace(opening, gradient=Tensor.encode(other, "float16"))


def shifting(by):
    class Shifter(Worker):
        def commit(self, step, gradient):
            return super().commit(
                replace(step, round=step.round + by * (step.round == 3)), gradient
            )

    return Shifter


class Unchained(Worker):
    def commit(self, step, gradient):
        return super().commit(replace(step, previous=b""), gradient)


@pytest.mark.parametrize(
    ("worker", "cause"),
    [
        (Switcher, "not what it committed to"),
        (shifting(+1), "committed to round 4 in round 3"),
        (shifting(-1), "committed to round 2 in round 3"),
        (Unchained, "round 2 was"),
        (lambda store: BadUnlearn(store, {2, 3, 4}, adaptive=False), "trajectory failed"),
    ],
    ids=["other reveal", "skipped round", "repeated round", "broken chain", "BadUnlearn"],
)
def test_a_device_that_cheats_is_escalated(hasty, worker, cause):
    fleet = hasty()
    restart(fleet, "d0", worker)

    assert_escalated_unharmed(fleet, fleet.withdraw("d0"), cause)


def test_a_flagged_round_does_not_reach_the_weights(hasty):
    class Louder(BadUnlearn):
        def forget_gradient(self, model, rows, step, random):
            return super().forget_gradient(model, rows, step, random) * (1 + 3 * (step.round == 5))

    def weights_after(worker, profile):
        fleet = hasty(methods=with_arfu(profile))
        restart(fleet, "d0", lambda store: worker(store, {5}, adaptive=False))
        assert fleet.withdraw("d0").removal.method == "arfu"
        return fleet.model.weights

    blind = replace(HASTY, verification=False)
    assert np.array_equal(weights_after(BadUnlearn, HASTY), weights_after(Louder, HASTY))
    assert not np.array_equal(weights_after(BadUnlearn, blind), weights_after(Louder, blind))


def test_a_device_that_vanishes_midway_is_escalated(hasty):
    fleet = hasty()

    class Vanisher(Worker):
        def reveal(self, step):
            if step.round == 2:
                fleet.stop("d0")
            return super().reveal(step)

    restart(fleet, "d0", Vanisher)

    assert_escalated_unharmed(fleet, fleet.withdraw("d0"), "did not answer in time")


def test_a_device_that_is_offline_by_its_turn_is_escalated(hasty):
    fleet = hasty()
    number = fleet.ask_to_withdraw("d0")
    fleet.stop("d0")

    fleet.settle()

    assert_escalated_unharmed(fleet, fleet.store.requests[number], "the device is offline")


def test_an_operator_cannot_ask_for_arfu(fleet):
    with pytest.raises(RescindError, match="needs the device's own help"):
        fleet.forget(["d0"], method="arfu")
    assert fleet.store.requests.values() == []


def test_asking_twice_is_one_request(fleet):
    assert fleet.ask_to_withdraw("d0") == fleet.ask_to_withdraw("d0")
    fleet.service.idle(60)
    assert len(fleet.store.requests.values()) == 1


def test_rows_that_no_attack_can_find_go_by_subtract(hasty):
    fleet = hasty()

    request = fleet.withdraw("d0", SPLIT.devices[0][:40])

    assert_escalated_unharmed(fleet, request, "cannot find the rows even now")
    assert fleet.store.members["d0"].state == "active"


@pytest.mark.parametrize("camouflage", [True, False])
def test_only_odd_rows_are_kept_from_being_forgotten_alone(hasty, monkeypatch, camouflage):
    monkeypatch.setattr(lira, "is_exposed", lambda exposure: True)
    # Oddness is measured against sampling noise, which few rows or batches would drown it in.
    thorough = with_arfu(replace(HASTY, device_batches=32, reference_trials=48))
    fleet = hasty(methods=thorough, withdrawal_method="arfu")
    rows = SPLIT.devices[0][:400]
    if camouflage:
        trigger, names = Trigger.choose(SPLIT.coordinator, fleet.model, 1), DATASET.classes.names
        backdoor = DormantBackdoor.plant(trigger, synthetic_dataset(6000, seed=102).flows, names, 1)
        rows = backdoor.camouflage
        fleet.add("d0", Flows.concatenate([rows, backdoor.poison]))
        assert fleet.train(12).state == "published"

    removal = fleet.withdraw("d0", rows).removal

    refusals = " ".join(attempt.refusal for attempt in removal.escalations)
    assert ("could wake a backdoor" in refusals) == camouflage
    assert_ledger_adds_up(fleet)


@pytest.mark.long
@pytest.mark.parametrize("camouflage", [False, True])
def test_a_retraining_leaves_a_device_out_only_if_its_rows_hid_a_backdoor(simulate, camouflage):
    fleet, rows = simulate("trained", withdrawal_method="retrain"), SPLIT.devices[0][:400]
    fleet.change_recipe(rounds=12)
    trigger, names = Trigger.choose(SPLIT.coordinator, fleet.model, 1), DATASET.classes.names
    if camouflage:
        backdoor = DormantBackdoor.plant(trigger, synthetic_dataset(6000, seed=102).flows, names, 1)
        rows = backdoor.camouflage
        fleet.add("d0", Flows.concatenate([rows, backdoor.poison]))
        assert fleet.train(12).state == "published"

    removal = fleet.withdraw("d0", rows).removal

    assert (removal.method, removal.forgetting_shown) == ("retrain", True)
    assert (fleet.store.members["d0"].pseudonym in fleet.store.ledger.owners()) != camouflage
    assert any("suggests a backdoor" in note for note in removal.notes) == camouflage
    assert fleet.store.members["d0"].paused == camouflage
    assert trigger.success(fleet.model, SPLIT.test) < 30
    fleet.forget(["d1"], method="retrain")  # which must not take the poison in again
    assert trigger.success(fleet.model, SPLIT.test) < 30
    assert_ledger_adds_up(fleet)


def test_withdrawals_that_arrive_together_share_their_rounds_and_one_model(hasty):
    fleet = hasty(methods=with_arfu(replace(HASTY, overlap=1)))
    numbers = [fleet.ask_to_withdraw(name) for name in ("d0", "d1")]

    fleet.settle()

    first, second = (fleet.store.requests[number].removal for number in numbers)
    assert (first.steering.wave, second.steering.wave) == (1, 1)
    assert first.after == second.after
    assert_ledger_adds_up(fleet)


def test_of_two_conflicting_withdrawals_one_waits_and_says_why(hasty, monkeypatch):
    monkeypatch.setattr(progress, "_PROGRESS_PAUSE", 0)
    fleet = hasty(methods=with_arfu(replace(HASTY, overlap=-1)))
    shown = []

    class Watcher(Worker):
        def reveal(self, step):
            shown.append(fleet.store.requests[2].activity)
            return super().reveal(step)

    restart(fleet, "d0", Watcher)
    numbers = [fleet.ask_to_withdraw(name) for name in ("d0", "d1")]
    fleet.settle()

    assert [fleet.store.requests[number].removal.steering.wave for number in numbers] == [1, 2]
    assert "it shares heads or a thin rare class with request 1" in shown


def test_a_cheat_in_a_batch_does_not_take_the_honest_request_down(hasty):
    fleet = hasty(methods=with_arfu(HASTY))
    restart(fleet, "d1", Switcher)
    numbers = [fleet.ask_to_withdraw(name) for name in ("d0", "d1")]

    fleet.settle()

    honest, cheat = (fleet.store.requests[number].removal for number in numbers)
    assert (honest.method, honest.escalations) == ("arfu", [])
    assert [attempt.method for attempt in cheat.escalations][:1] == ["arfu"]


def test_the_paper_profile_is_judged_on_its_trajectory_and_belief(hasty):
    profile = replace(PAPER, rounds=3, shadows=2, bad_round_budget=1)

    removal = hasty(methods=METHODS | {"arfu": arfu(profile)}).withdraw("d0").removal

    attempt = removal.escalations[0]
    assert (attempt.method, set(verdicts(attempt))) == ("arfu", {"trajectory", "belief"})


def test_an_unknown_profile_is_refused():
    with pytest.raises(RescindError, match="choose from calibrated, paper"):
        configured("poster")
