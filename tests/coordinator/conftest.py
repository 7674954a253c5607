from contextlib import closing

import pytest

from benchmarks.simulator import Simulator
from coordinator.training.learning_rates import LocalTraining
from coordinator.unlearning import repair, subtract
from coordinator.unlearning.arfu.method import arfu
from coordinator.unlearning.registry import METHODS
from tests.coordinator.probes import HASTY, forest_fleet, small_forests
from tests.support import SPLIT


@pytest.fixture
def hasty(simulate, monkeypatch):
    """Like `simulate`, with few steps everywhere: for tests in which quality does not matter."""
    monkeypatch.setattr(subtract, "SLICES", 40)
    monkeypatch.setattr(subtract, "SETTLING_STEPS", 40)
    monkeypatch.setattr(repair, "SCHEDULE", (LocalTraining(7e-4, steps=5),))

    def open_copy(template="trained", **options):
        fleet = simulate(template, **{"methods": METHODS | {"arfu": arfu(HASTY)}} | options)
        fleet.change_recipe(warm_start_steps=60, rounds=2, local_steps=10)
        return fleet

    return open_copy


@pytest.fixture
def small_trees():
    with small_forests():
        yield


@pytest.fixture(scope="session")
def _trained_forest(tmp_path_factory):
    root = tmp_path_factory.mktemp("forest")
    with (
        small_forests(),
        closing(forest_fleet(root, SPLIT.devices)) as fleet,
    ):
        assert fleet.train().state == "published"
    return fleet.folder


@pytest.fixture
def forest(_trained_forest, small_trees, tmp_path):
    """Four sites have trained a forest, and the coordinator has no rows."""
    with closing(Simulator.copy_of(_trained_forest, tmp_path / "forest", seed=1)) as fleet:
        yield fleet
