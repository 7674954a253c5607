import pytest

from coordinator.methods.feddam import Outcome, choose
from protocol.errors import RescindError


def sweep(*accuracies):
    return [Outcome(strength, None, *pair) for strength, pair in enumerate(accuracies, 1)]


@pytest.mark.parametrize(
    ("outcomes", "strength"),
    [
        (sweep((0, 82.4), (0, 82.2), (0, 82.0)), 2),
        (sweep((0.9, 97.5), (0, 97.1)), 1),
        (sweep((1.1, 99), (0, 90), (0, 80)), 2),
    ],
    ids=["a near tie", "a clear loss", "one that remembers"],
)
def test_the_sweep_keeps_the_strongest_overwrite_that_costs_little(outcomes, strength):
    assert choose(outcomes, tolerance=1).strength == strength


def test_a_sweep_that_never_forgets_is_refused():
    with pytest.raises(RescindError, match=r"under 7\.0%"):
        choose(sweep((40, 90), (7, 80)), tolerance=1)
