import pytest

from coordinator.training.learning_rates import LocalTraining
from coordinator.unlearning import repair, subtract
from coordinator.unlearning.arfu.method import arfu
from coordinator.unlearning.registry import METHODS
from tests.coordinator.probes import HASTY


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
