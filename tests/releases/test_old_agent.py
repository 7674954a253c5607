"""An earlier release's agent, as a real process, in a fleet that today's code serves."""

import numpy as np
import pytest
from msgspec.structs import replace

from coordinator import RescindError
from coordinator.demo.datasets import synthetic_dataset
from coordinator.unlearning.arfu import profiles
from tests.coordinator.probes import HASTY, exact_fleet
from tests.e2e.processes import until
from tests.support import SPLIT

ROWS = synthetic_dataset(4000, seed=101).flows
of_protocol_1 = pytest.mark.parametrize("old_edge", ["0.1.0"], indirect=True)


def train_with(fleet, old, rows, **options):
    """The old device adds rows, trains, and detects with the result. Returns its agent."""
    old.add(rows)
    agent = old.start()
    assert fleet.train(**options).state == "published"
    old.await_model()
    assert np.mean(old.detect(SPLIT.test) == SPLIT.test.labels) > 0.8
    return agent


def assert_has_left(shell, old, agent):
    status = old.json("status")
    assert (status["removed"], status["model"], status["rows"]) == (True, None, {})
    assert old.seen().state == "removed"
    assert shell.stop(agent) == [0]
    assert "Traceback" not in shell.logs()


def test_it_trains_a_network_and_helps_to_undo_that(with_old_device, hasty, shell, monkeypatch):
    # Keys and canaries are fresh here, so every verdict is left to the seeded tests.
    trusting = replace(HASTY, refuses_suspects=False, bad_round_budget=1)
    monkeypatch.setitem(profiles.PROFILES, "calibrated", trusting)
    simulator = hasty("joined")
    simulator.change_recipe(local_steps=40)
    for name in ("d1", "d2", "d3"):  # among fewer, its canaries leave their trace sooner
        simulator.stop(name)
    fleet, old = with_old_device(simulator)
    agent = train_with(fleet, old, ROWS, rounds=8)

    removal = old.withdraw()["removal"]

    first = [*removal["escalations"], removal][0]
    checks = {check["name"]: check["figures"] for check in first["checks"]}
    assert (first["method"], checks["trajectory"]["rounds"]) == ("arfu", HASTY.rounds)
    assert "auc_after" in checks["membership"]
    assert_has_left(shell, old, agent)


def test_it_trains_the_exact_model_and_leaves_no_trace(with_old_device, shell, tmp_path):
    fleet, old = with_old_device(exact_fleet(tmp_path))
    before = fleet.status().model.digest
    agent = train_with(fleet, old, ROWS[:500])

    some = old.withdraw(ROWS[:50])
    assert sum(old.json("status")["rows"].values()) == 450
    rest = old.withdraw()

    for verification, scope in ((some, "rows"), (rest, "device")):
        removal = verification["removal"]
        assert (removal["request"]["scope"], removal["method"]) == (scope, "exact")
        assert verification["forgetting_shown"]
    assert some["removal"]["after"]["digest"] != before == rest["removal"]["after"]["digest"]
    assert_has_left(shell, old, agent)


@of_protocol_1
def test_it_follows_a_switch_to_the_forest(with_old_device, hasty, small_trees, shell):
    fleet, old = with_old_device(hasty("joined"))
    old.add(ROWS[:500])
    agent = old.start()
    until(lambda: old.seen().rows and old.seen().online, "its rows")

    fleet.switch("forest", hold=True)
    fleet.promote()

    old.await_model()
    assert fleet._store.model.familiar  # which that release knows nothing of
    assert np.mean(old.detect(SPLIT.test) == SPLIT.test.labels) > 0.8
    status = fleet.status()
    assert (status.old_agents, status.not_in_model) == (["old"], [])
    assert status.evaluation.unjudged == {"old": "its agent is too old"}
    assert old.withdraw()["removal"]["strength"] == "exact"
    assert_has_left(shell, old, agent)


@of_protocol_1
def test_it_is_named_before_a_move_or_a_new_key_and_owes_an_erasure(
    with_old_device, shell, tmp_path
):
    fleet, old = with_old_device(exact_fleet(tmp_path))
    before, founded = fleet.status().model.digest, fleet.status().broker
    train_with(fleet, old, ROWS[:500])

    assert fleet.status().cannot_follow == ["old"]
    for change in (fleet.rotate_key, lambda: fleet.move_broker("embedded")):
        with pytest.raises(RescindError, match="the agent of old is too old to follow"):
            change()
    assert (fleet.status().key.handovers, fleet.status().broker) == (0, founded)

    erased = fleet.erase(["10.0.0.66"])

    assert erased.removal.erased.outstanding == [old.seen().pseudonym]
    assert fleet.status().model.digest == before
    old.await_model()
    assert old.json(f"verify {erased.receipt}")["removal"]["method"] == "exact"
