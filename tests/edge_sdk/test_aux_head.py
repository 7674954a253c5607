import numpy as np
import pytest
from msgspec.structs import replace

from edge_sdk.common.learning.aux_head import Frozen, overwrite
from edge_sdk.common.learning.membership import familiarity
from edge_sdk.common.learning.training import Examples
from protocol.model.manifest import Classes
from protocol.model.tensors import Tensor
from protocol.wire.steps import Momenta, Overwrite, Target

FEATURES = np.array([[1, -2], [0.5, 3]], np.float32)
LOGITS = np.array([[2, 0, -1, 0], [0.5, -0.5, 3, 1]], np.float32)
ROWS = Frozen(Examples(FEATURES, np.array([0, 2]), np.ones(2, np.int64)), LOGITS)
CLASSES = Classes(["Normal", "Flood", "Scan", "Worm"], benign=[0])
HEAD = np.linspace(-1, 1, 12, dtype=np.float32)
STEP = Overwrite(
    Tensor.encode(HEAD, "float32"), Target(label=2), strength=3.0, steps=5, learning_rate=0.5,
    blend=0.3,
)  # fmt: skip


def numeric_gradient(head, row, targets):
    def loss(head):
        extra = head[:8].reshape(4, 2) @ FEATURES[row] + head[8:]
        logits = LOGITS[row] + STEP.blend * extra
        return np.log(np.exp(logits).sum()) - np.dot(targets / np.sum(targets), logits)

    return np.array(
        [(loss(head + nudge) - loss(head - nudge)) / 2e-5 for nudge in 1e-5 * np.eye(12)]
    )


def gradients(head, step):
    """With one retained and one forgotten row, every batch is the same."""
    own, decoys = np.array([1, 0, 0, 0]), np.array([1, 1, 0, 1])
    if step.calibrated:
        own, decoys = np.exp(LOGITS.astype(np.float64)) * [[1, 1, 1, 1], [0, 1, 0, 1]]
    return numeric_gradient(head, 0, own), step.strength * numeric_gradient(head, 1, decoys)


def decay(head):
    return 1e-4 * head * (np.arange(12) < 8)


def run(step, rows=(0, 1)):
    retained, forgotten = (ROWS[np.array([row] * (row in rows), int)] for row in (0, 1))
    return overwrite(retained, forgotten, CLASSES, step, np.random.default_rng(1))


@pytest.mark.parametrize("changes", [{}, {"calibrated": False}, {"proximal": 0.3}], ids=str)
@pytest.mark.parametrize("rows", [[0, 1], [0], [1]], ids=["both", "retained", "forgotten"])
def test_the_step_equals_a_slow_reference(rows, changes):
    step, head, retain, forget = replace(STEP, **changes), HEAD.astype(np.float64), 0, 0
    for _ in range(step.steps):
        kept, overwritten = gradients(head, step)
        retain = 0.9 * retain + 0.1 * kept * (0 in rows)
        forget = 0.7 * forget + 0.3 * overwritten * (1 in rows)
        pull = step.proximal * (head - HEAD)
        head = head - step.learning_rate * (forget + 0.2 * retain + decay(head) + pull)

    reply = run(step, rows)

    np.testing.assert_allclose(reply.delta.decode(12), head - HEAD, atol=1e-5)
    assert (reply.alignment is not None) == (len(rows) == 2)


def test_equal_momenta_are_one_buffer_on_the_sum():
    head, buffer = HEAD.astype(np.float64), 0
    for _ in range(STEP.steps):
        buffer = 0.9 * buffer + 0.1 * sum(gradients(head, STEP))
        head = head - STEP.learning_rate * (buffer + decay(head))

    reply = run(replace(STEP, momenta=Momenta(0.9, 0.9, 1, 1)))

    np.testing.assert_allclose(reply.delta.decode(12), head - HEAD, atol=1e-5)


def test_the_alignment_is_that_of_the_two_gradients():
    retain, forget = gradients(HEAD.astype(np.float64), STEP)
    expected = retain @ forget / np.linalg.norm(retain) / np.linalg.norm(forget)

    alignment = run(replace(STEP, steps=1)).alignment

    assert alignment.gradient_cosine == pytest.approx(expected, abs=1e-4)
    assert alignment.opposed_share == (expected < 0)


def test_familiarity_finds_members_within_each_class_only():
    """Class 1 is simply easier. Among class 0, half of the members stand out."""
    margins = np.array([9, 0.5, 5, 5, *np.linspace(0, 1, 100), *[5] * 300])
    labels = np.array([0, 0, 1, 1, *[0] * 100, *[1] * 300])
    logits = np.eye(2)[labels] * margins[:, None]

    found = familiarity(logits, labels, members=4)

    losses = np.log1p(np.exp(-margins))
    assert found.held_out_loss == pytest.approx((losses[4:104].mean() + losses[-1]) / 2)
    assert found.auc == pytest.approx((0.75 + 0.5) / 2, abs=0.01)
    assert found.true_positives == 0.25
