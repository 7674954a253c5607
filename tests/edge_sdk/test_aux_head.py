import numpy as np
import pytest

from edge_sdk.aux_head import Frozen, overwrite
from edge_sdk.training import Examples
from protocol.steps import Overwrite
from protocol.tensors import Tensor

FEATURES = np.array([[1, -2], [0.5, 3]], np.float32)
LOGITS = np.array([[2, 0, -1], [0.5, -0.5, 3]], np.float32)
LABELS = np.array([0, 2])
HEAD = np.linspace(-1, 1, 9, dtype=np.float32)
STEP = Overwrite(
    Tensor.encode(HEAD, "float32"), forget_class=2, decoys=[0, 1], strength=3.0, steps=5,
    learning_rate=0.5, blend=0.3,
)  # fmt: skip


def numeric_gradient(head, row, targets):
    def loss(head):
        extra = head[:6].reshape(3, 2) @ FEATURES[row] + head[6:]
        logits = LOGITS[row] + STEP.blend * extra
        return np.log(np.exp(logits).sum()) - np.dot(targets, logits)

    return np.array(
        [(loss(head + nudge) - loss(head - nudge)) / 2e-5 for nudge in 1e-5 * np.eye(9)]
    )


def slow_overwrite(rows):
    """With one retained and one forgotten row, every batch is the same."""
    head, retain, forget = HEAD.astype(np.float64), 0, 0
    own = np.exp(LOGITS[0].astype(np.float64))
    decoys = np.exp(LOGITS[1].astype(np.float64)) * [1, 1, 0]
    for _ in range(STEP.steps):
        if 0 in rows:
            retain = 0.9 * retain + 0.1 * numeric_gradient(head, 0, own / own.sum())
        if 1 in rows:
            gradient = numeric_gradient(head, 1, decoys / decoys.sum())
            forget = 0.7 * forget + 0.3 * STEP.strength * gradient
        decay = 1e-4 * head * (np.arange(9) < 6)
        head = head - STEP.learning_rate * (forget + 0.2 * retain + decay)
    return head - HEAD


@pytest.mark.parametrize("rows", [[0, 1], [0], [1]], ids=["both", "retained", "forgotten"])
def test_the_step_equals_a_slow_reference(rows):
    frozen = Frozen(Examples(FEATURES, LABELS, np.ones(2, np.int64))[rows], LOGITS[rows])
    delta = overwrite(frozen, LABELS[rows] == 2, STEP, np.random.default_rng(1))
    np.testing.assert_allclose(delta, slow_overwrite(rows), atol=1e-5)
