"""FedDAM for classes, rows and devices: the choice, the aggregation rules and the receipt."""

from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from coordinator.unlearning.feddam.method import feddam
from coordinator.unlearning.feddam.profiles import CALIBRATED, PAPER
from coordinator.unlearning.feddam.rounds import weigh
from coordinator.unlearning.feddam.sweep import Outcome, choose, loss_check
from coordinator.unlearning.registry import METHODS, configured
from protocol.errors import RescindError
from protocol.wire.steps import Appraisal, Familiarity
from tests.coordinator.probes import assert_ledger_adds_up, entry_of
from tests.support import SPLIT


def sweep(*results):
    return [
        Outcome(SimpleNamespace(strength=strength), *result, checks={})
        for strength, result in enumerate(results, 1)
    ]


@pytest.mark.parametrize(
    ("outcomes", "profile", "strength"),
    [
        (sweep((82.4, ""), (82.2, ""), (82.0, "")), CALIBRATED, 2),
        (sweep((82.4, ""), (82.2, ""), (82.0, "")), PAPER, 1),
        (sweep((97.5, ""), (97.1, "")), CALIBRATED, 1),
        (sweep((99, "It remembers."), (90, ""), (80, "")), CALIBRATED, 2),
    ],
    ids=["a near tie", "as published", "a clear loss", "one that remembers"],
)
def test_the_sweep_keeps_the_overwrite_that_costs_least(outcomes, profile, strength):
    assert choose(outcomes, slack=profile.tie_slack).run.strength == strength


def test_a_sweep_that_never_forgets_is_refused():
    with pytest.raises(RescindError, match="At the last: Still 7%"):
        choose(sweep((90, "Still 40%"), (80, "Still 7%")), slack=0)


@pytest.mark.parametrize(
    ("profile", "before", "after", "verdict"),
    [
        (CALIBRATED, 0.2, 0.31, "passed"),
        (CALIBRATED, 0.2, 0.29, "failed"),
        (CALIBRATED, 0.31, 0.31, "inconclusive"),
        (PAPER, 0.2, 1.4, "failed"),
        (PAPER, 0.2, 1.5, "passed"),
    ],
)
def test_the_loss_has_to_cross_its_bound(profile, before, after, verdict):
    appraisal = Appraisal(*(Familiarity(loss, 0.3, 0.5, 0) for loss in (before, after)))

    assert loss_check(appraisal, profile).verdict == verdict


def test_fednova_is_fedavg_until_step_counts_differ():
    nova = replace(PAPER, aggregation="fednova")

    assert weigh(nova, [100, 300], [40, 40]) == weigh(PAPER, [100, 300], [40, 40]) == [0.25, 0.75]
    assert weigh(nova, [100, 300], [10, 50]) == pytest.approx([1.0, 0.6])


def test_a_class_receipt_says_where_the_rows_go_and_what_is_left(fleet):
    before, features = fleet.model.weights, fleet.model.graphs.features

    removal = fleet.forget_class("Scan").removal

    (figures,) = (check.figures for check in removal.checks if check.name == "forget accuracy")
    assert figures["accuracy_after"] <= 1 < 50 < figures["probe_accuracy"]
    assert sum(share for key, share in figures.items() if key.startswith("called:")) > 95
    assert figures["loss_after"] > 1 > figures["loss_before"]
    assert 30 < figures["membership_auc_after"] < 70
    assert removal.diagnostics["forget_alignment"] > removal.diagnostics["retain_alignment"]
    body = slice(-len(fleet.model.classes.names) * (features + 1))
    np.testing.assert_array_equal(fleet.model.weights[body], before[body])


def test_the_profile_and_the_aggregation_rule_reach_the_devices(simulate):
    def weights(*settings):
        fleet = simulate(methods=configured("calibrated", *settings))
        removal = fleet.forget_class("Scan").removal
        assert (removal.settings["profile"], removal.settings["aggregation"]) == settings
        return fleet.model.weights.tobytes()

    plain = weights("calibrated", "fedavg")

    assert weights("calibrated", "fednova") == plain
    assert plain not in (weights("calibrated", "fedprox"), weights("paper", "fedavg"))


def test_withdrawn_rows_are_overwritten_until_they_fit_like_unseen_ones(simulate):
    fleet, rows = simulate(withdrawal_method="feddam"), SPLIT.devices[0]

    removal = fleet.withdraw("d0", rows[::2]).removal

    (check,) = (check for check in removal.checks if check.name == "forget loss")
    assert (removal.method, removal.strength) == ("feddam", "suppressed")
    assert check.figures["loss_before"] < check.figures["bound"] <= check.figures["loss_after"]
    assert_ledger_adds_up(fleet)


def test_a_device_leaves_by_feddam_but_its_canaries_deny_the_proof(fleet):
    removal = fleet.forget(["d0"], method="feddam").removal

    assert (removal.method, removal.forgetting_shown) == ("feddam", False)
    assert {check.name: check.verdict for check in removal.checks} == {
        "forget loss": "passed", "utility": "passed", "canaries": "failed", "sites": "passed",
    }  # fmt: skip
    assert entry_of(fleet, "d0") is None
    assert_ledger_adds_up(fleet)


@pytest.mark.parametrize("cause", ["offline", "no overwrite strength", "cannot show forgetting"])
def test_a_device_request_escalates(simulate, cause):
    idle = feddam(replace(CALIBRATED, row_strengths=(0.0,)))
    fleet = simulate(methods=METHODS | ({"feddam": idle} if "strength" in cause else {}))
    if cause == "offline":
        fleet.stop("d1")

    removal = fleet.forget(["d1"], method="feddam", strict="show" in cause).removal

    assert removal.method == "subtract"
    assert cause in removal.escalations[0].refusal


def test_a_compromised_device_is_never_asked_to_help(fleet):
    with pytest.raises(RescindError, match="use subtract"):
        fleet.forget(["d0"], method="feddam", compromised=True)


def test_a_strength_that_only_just_forgets_is_the_last_choice():
    narrow, clear = (
        Outcome(SimpleNamespace(strength=strength), retained, "", {}, is_narrow)
        for strength, retained, is_narrow in ((1, 95, True), (3, 94, False))
    )

    assert choose([narrow, clear], slack=0) is clear
    assert choose([narrow], slack=0) is narrow
