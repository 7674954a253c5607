"""The figures agree with scikit-learn's."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score

from coordinator.training.metrics import Predictions
from protocol.model.manifest import Classes

CLASSES = Classes(["idle", "web", "flood", "scan"], benign=[0, 1])

answers = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(1, 9)), min_size=1, max_size=40
).map(lambda rows: Predictions(*np.array(rows).T, CLASSES))


@given(answers)
def test_macro_f1_and_accuracy_count_every_copy(found):
    actual, predicted = (np.repeat(x, found.copies) for x in (found.labels, found.predicted))

    macro_f1 = f1_score(actual, predicted, labels=np.unique(actual), average="macro")
    assert found.macro_f1() == pytest.approx(100 * macro_f1)
    assert found.accuracy() == pytest.approx(100 * accuracy_score(actual, predicted))


@given(answers)
def test_a_false_alarm_is_a_benign_flow_called_an_attack(found):
    table = confusion_matrix(
        found.labels, found.predicted, labels=range(4), sample_weight=found.copies
    )

    assert found.false_alarms() == pytest.approx(
        100 * table[:2, 2:].sum() / max(table[:2].sum(), 1)
    )
