"""A method, an aggregation rule and a stored name fit in without any other change."""

import subprocess
import sys

import numpy as np
import pytest

from coordinator.audit.decision import Policy
from coordinator.models import family_of
from coordinator.models.neural.network import build
from coordinator.store.ledger import HOUSE
from coordinator.unlearning import registry, subtract
from coordinator.unlearning.method import Method
from tests.coordinator.probes import assert_ledger_adds_up, entries, operator


@pytest.mark.parametrize(
    ("model", "scope", "first", "withdrawn", "expected"),
    [
        ("edge", "device", "auto", False, "discard subtract retrain"),
        ("edge", "rows", "auto", True, "discard arfu subtract retrain"),
        ("edge", "device", "subtract", True, "subtract retrain"),
        ("edge", "device", "feddam", True, "discard feddam subtract retrain"),
        ("edge", "device", "mine", True, "discard mine subtract retrain"),
        ("edge", "class", "auto", False, "feddam retrain"),
        ("edge", "own", "auto", False, "retrain"),
        ("forest", "class", "auto", False, "exact"),
    ],
)
def test_plans_follow_from_the_registry(model, scope, first, withdrawn, expected):
    methods = registry.configured(own={"mine": lambda bench: bench.weights})
    assert (
        registry.plan(methods, family_of(model), scope, first, withdrawn=withdrawn)
        == expected.split()
    )


def test_a_registered_method_is_offered_planned_run_and_audited(hasty, monkeypatch):
    given = []

    def run(job, env):
        given.append(repr((job, env.active(), vars(env))))
        return subtract.SUBTRACT.run(job, env)

    policy = Policy("approximate", dict.fromkeys(("device", "rows"), ("canaries", "utility")))
    listed = list(registry.METHODS.items())
    listed.insert(3, ("novel", Method("novel", "It was done anew.", policy, run)))
    monkeypatch.setattr(registry, "METHODS", dict(listed))
    fleet = hasty(methods=registry.configured())
    canaries = [c for member in fleet.store.members.values() for c in member.canaries]

    assert operator(fleet).forget(devices=["d0"], method="novel", wait=False).plan[1] == "novel"
    fleet.settle()

    removal = operator(fleet).requests()[0].removal
    assert (removal.method, removal.forgetting_shown) == ("novel", True)
    assert "novel" in registry.withdrawal_choices()
    secrets = [fleet.store.config.secret, *(canary.seed for canary in canaries)]
    assert not any(repr(secret) in given[0] for secret in secrets)


def test_another_aggregation_rule_is_booked_like_the_default(hasty):
    def house_alone(own, updates, shares):
        yield own / 2
        yield from (np.zeros_like(own) for _ in updates)

    fleet = hasty("joined")
    fleet.service.env.aggregate = house_alone

    assert fleet.train(1).state == "published"
    assert list(entries(fleet.store.database)) == [HOUSE]
    assert_ledger_adds_up(fleet)


def test_the_name_under_which_the_first_release_stored_the_cnn_still_builds_it():
    old, new = (build(n, (16, 16, 3), 4, seed=0) for n in ("coordinator.networks.cnn:cnn", "cnn"))
    assert str(old) == str(new)


def test_filing_a_request_loads_no_heavy_library(templates):
    program = (
        "import sys; from coordinator import Coordinator; fleet = Coordinator(sys.argv[1]);"
        "fleet.status(); fleet.forget(devices=['d0'], dry_run=True);"
        "print(sorted({'torch', 'sklearn', 'scipy', 'onnx'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", program, templates / "trained/fleet"]
    assert subprocess.check_output(command, text=True) == "[]\n"
