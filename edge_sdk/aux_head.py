"""FedDAM's local steps: dual-asymmetric momentum on a linear head over frozen features."""

from dataclasses import dataclass

import numpy as np

from edge_sdk.training import Examples
from protocol.arrays import Floats, Mask, softmax
from protocol.steps import Overwrite

BATCH = 64
BETA_FORGET, BETA_RETAIN = 0.7, 0.9
GAMMA_FORGET, GAMMA_RETAIN = 1.0, 0.2
WEIGHT_DECAY = 1e-4


@dataclass(frozen=True)
class Frozen:
    """Rows as the installed model sees them; `examples.inputs` holds their features."""

    examples: Examples
    logits: Floats

    def gradient(self, head: Floats, blend: float, rows: np.ndarray, targets: Floats) -> Floats:
        features = self.examples.inputs[rows]
        logits = self.logits[rows] + blend * head_logits(head, features)
        error = blend * (softmax(logits) - targets) / len(rows)
        return np.concatenate([(error.T @ features).ravel(), error.sum(axis=0)])


def head_logits(head: Floats, features: Floats) -> Floats:
    """`head` is a (classes, width) matrix and then its bias, laid out like the main head."""
    width = features.shape[1]
    classes = len(head) // (width + 1)
    return features @ head[:-classes].reshape(classes, width).T + head[-classes:]


def overwrite(frozen: Frozen, forget: Mask, step: Overwrite, random: np.random.Generator) -> Floats:
    """The change that `step` makes to its head."""
    examples, classes = frozen.examples, frozen.logits.shape[1]
    start = step.head.decode(classes * (examples.inputs.shape[1] + 1))
    head = start.copy()
    retain_momentum, forget_momentum = np.zeros_like(head), np.zeros_like(head)

    def batches(among: Mask) -> np.ndarray:
        if not among.any():
            return np.zeros((step.steps, 0), np.int64)
        return np.flatnonzero(among)[examples[among].draw(random, step.steps, BATCH)]

    for retained, forgotten in zip(batches(~forget), batches(forget), strict=True):
        if len(retained):
            # The model's own outputs: a few skewed devices' labels would move the other classes.
            targets = softmax(frozen.logits[retained])
            gradient = frozen.gradient(head, step.blend, retained, targets)
            retain_momentum += (1 - BETA_RETAIN) * (gradient - retain_momentum)
        if len(forgotten):
            # The model's own second choice: uniform labels would flood the rare classes.
            targets = np.zeros((BATCH, classes), np.float32)
            targets[:, step.decoys] = softmax(frozen.logits[forgotten][:, step.decoys])
            gradient = frozen.gradient(head, step.blend, forgotten, targets)
            forget_momentum += (1 - BETA_FORGET) * (step.strength * gradient - forget_momentum)
        head[:-classes] *= 1 - step.learning_rate * WEIGHT_DECAY
        head -= step.learning_rate * (
            GAMMA_FORGET * forget_momentum + GAMMA_RETAIN * retain_momentum
        )
    return head - start
