"""A suite's figures: means, intervals, verdicts and resumption."""

from pathlib import Path

import pytest

from benchmarks.results import Trial, paired, target, targets_table
from benchmarks.workspace import Workspace


def trial(**arms):
    return Trial("flows", 1, arms)


def test_a_target_is_judged_on_the_mean_with_students_interval():
    found = target("gap", [1, 2, 3], "<=", 2)

    assert (found.value, found.met) == (2, True)
    assert found.interval == pytest.approx(4.303 / 3**0.5, abs=1e-3)
    assert not target("gap", [1, 2, 3], "<", 2).met


def test_what_was_not_measured_is_not_met():
    assert "| not measured | <= 2 |  |" in targets_table([target("gap", [], "<=", 2)])


def test_differences_are_taken_within_a_trial():
    trials = [trial(a={"x": 5}, b={"x": 3}), trial(a={"x": 9}), trial(a={"x": 1}, b={"x": 2})]

    assert paired(trials, "a", "b", "x") == [2, -1]


def test_a_finished_arm_is_not_run_again(tmp_path):
    def run(value):
        return Workspace(Path("flows.csv"), 1, tmp_path).figures("arm", lambda: {"x": value})

    assert run(1) == run(2) == {"x": 1}
