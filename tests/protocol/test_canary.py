import numpy as np
import pytest

from protocol.arrays import one_hot
from protocol.model.canary import ROWS, TRACE, Canary, bounds

CANARY = Canary(bytes(range(32)), version=0, classes=5)
ALL = [0, 1, 2, 3, 4]


def test_rows_and_commitment_are_pinned():
    inputs, labels = CANARY.rows(3)
    assert labels[:8].tolist() == [3, 1, 2, 0, 4, 2, 4, 2]
    assert inputs[0].tolist() == pytest.approx([-0.765363, 0.141916, -0.817776], abs=1e-6)
    assert CANARY.commitment() == "f90b2e291434bf000015e892ded84673d902782f07debb6d06c7ce1d9cbaabe9"


def test_rows_lie_in_the_encoders_range_and_labels_do_not_depend_on_the_width():
    inputs, labels = CANARY.rows(40)
    assert inputs.shape == (ROWS, 40)
    assert np.abs(inputs).max() <= 1
    assert labels.tolist() == CANARY.rows(0)[1].tolist()


@pytest.mark.parametrize("live", [ALL, [0, 2, 3]])
def test_z_is_standard_normal_for_a_model_that_never_saw_the_canary(live):
    random = np.random.default_rng(1)
    skewed = (3 * random.standard_normal((ROWS, 5)) + [8, 0, 0, -3, 1]).astype(np.float32)
    z = [Canary(random.bytes(32), 0, 5).z(skewed, live) for _ in range(2000)]
    assert np.mean(z) == pytest.approx(0, abs=0.08)
    assert np.std(z) == pytest.approx(1, abs=0.06)


def test_z_is_large_for_a_model_that_knows_the_labels():
    knowing = one_hot(CANARY.rows(0)[1], 5)
    assert CANARY.z(knowing, ALL) > 2 * TRACE
    assert CANARY.z(-knowing, ALL) < -2 * TRACE


def test_z_ignores_shifts_and_classes_that_came_later():
    logits = np.random.default_rng(1).standard_normal((ROWS, 6)).astype(np.float32)
    shifted = logits + np.arange(ROWS)[:, None]
    assert CANARY.z(shifted, [*ALL, 5]) == pytest.approx(CANARY.z(logits[:, :5], ALL))


def test_z_is_zero_without_evidence():
    assert CANARY.z(np.ones((ROWS, 5), np.float32), ALL) == 0
    assert CANARY.z(np.ones((ROWS, 5), np.float32), []) == 0


def test_bounds_demand_half_the_trace_gone_and_widen_with_more_tests():
    assert bounds(10, 1) == pytest.approx((-4, 3))
    assert bounds(5, 1) == pytest.approx((-4, 2.5))
    lowest, highest = bounds(10, 8)
    assert lowest < -4
    assert highest > 3
