"""The audit can fail: a bad method's model is never deployed."""

import numpy as np
import pytest

from coordinator.store.ledger import HOUSE
from coordinator.training.fedavg import train_round
from coordinator.training.learning_rates import LocalTraining
from coordinator.unlearning.method import Candidate
from protocol.model.canary import TRACE
from protocol.receipts import receipt
from tests.coordinator.probes import do_nothing, replacing, verdicts


def only_fine_tune(job, env):
    draft = env.ledger.draft()
    env.call_quorum()
    for _ in range(2):
        train_round(env, draft, LocalTraining(1e-3, steps=30))
    return Candidate(draft)


def wreck(job, env):
    draft = env.ledger.draft()
    noise = env.random.normal(0, 0.1, len(draft.total)).astype(np.float32)
    draft.book(HOUSE, noise - draft.weights)
    return Candidate(draft)


def crash(job, env):
    raise ZeroDivisionError("a bug in the method")


def best_remembered(fleet):
    member = max(fleet.store.members.values(), key=lambda member: member.peak_z)
    assert member.peak_z >= TRACE
    return member.name


@pytest.mark.parametrize(
    ("run", "check"), [(do_nothing, "canaries"), (only_fine_tune, "canaries"), (wreck, "utility")]
)
def test_a_bad_method_is_refused_and_escalated(hasty, run, check):
    fleet = hasty(methods=replacing("subtract", run))
    releases = len(fleet.store.releases.values())

    request = fleet.forget([best_remembered(fleet)])

    removal = receipt.verify(request.receipt, fleet.store.identity.public.signing)
    (refused,) = removal.escalations
    assert (refused.method, verdicts(refused)[check]) == ("subtract", "failed")
    assert (removal.method, removal.strength) == ("retrain", "exact")
    assert removal.forgetting_shown
    assert len(fleet.store.releases.values()) == releases + 1


def test_the_real_subtract_passes_the_same_audit(fleet):
    removal = fleet.forget([best_remembered(fleet)], strict=True).removal

    assert (removal.method, removal.escalations) == ("subtract", [])
    assert verdicts(removal) == {"canaries": "passed", "utility": "passed"}
    assert removal.forgetting_shown


def test_a_method_that_crashes_is_escalated(hasty):
    removal = hasty(methods=replacing("subtract", crash)).forget(["d0"]).removal

    assert [attempt.refusal for attempt in removal.escalations] == ["a bug in the method"]
    assert removal.method == "retrain"


def test_doing_nothing_while_claiming_to_be_exact_fails_provenance(hasty):
    claims = {"strength": "exact", "required": {"device": ("provenance",)}}

    removal = hasty(methods=replacing("subtract", do_nothing, **claims)).forget(["d0"]).removal

    assert verdicts(removal.escalations[0]) == {"provenance": "failed"}
    assert removal.method == "retrain"


def test_a_required_check_without_evidence_does_not_pass(hasty):
    methods = replacing("subtract", do_nothing, required={"device": ("hearsay",)})

    removal = hasty(methods=methods).forget(["d0"]).removal

    assert verdicts(removal.escalations[0]) == {"hearsay": "not measured"}


def test_the_mask_does_not_hide_a_feddam_that_does_nothing(hasty):
    fleet = hasty(methods=replacing("feddam", do_nothing))

    removal = fleet.forget_class("Scan").removal

    assert verdicts(removal.escalations[0]) == {"forget accuracy": "failed", "utility": "passed"}
    assert removal.method == "retrain"
    assert f"class/{fleet.model.classes.names.index('Scan')}" not in fleet.store.ledger.lineage


@pytest.fixture
def faintly_trained(hasty):
    fleet = hasty("joined")
    assert fleet.train(1).state == "published"
    assert fleet.store.members["d0"].peak_z < TRACE
    return fleet


def test_without_a_trace_the_receipt_says_that_forgetting_was_not_shown(faintly_trained):
    removal = faintly_trained.forget(["d0"]).removal

    assert (removal.method, verdicts(removal)["canaries"]) == ("subtract", "inconclusive")
    assert not removal.forgetting_shown
    assert any("not shown" in note for note in removal.notes)


def test_without_a_trace_a_strict_request_escalates(faintly_trained):
    removal = faintly_trained.forget(["d0"], strict=True).removal

    assert "too faint a trace" in removal.escalations[0].refusal
    assert (removal.method, removal.forgetting_shown) == ("retrain", True)
