"""FedDAM's local steps: dual-asymmetric momentum on a linear head over frozen features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from edge_sdk.common.learning.runtime import Engine
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, Ints, Mask, one_hot, softmax
from protocol.model.manifest import Classes
from protocol.model.tensors import Tensor
from protocol.wire.steps import Alignment, Overwrite, Overwritten

BATCH = 64
WEIGHT_DECAY = 1e-4


@dataclass(frozen=True)
class Frozen:
    """Rows as a model sees them; `examples.inputs` holds their features."""

    examples: Examples
    logits: Floats

    @classmethod
    def of(cls, engine: Engine, weights: Floats, rows: Examples) -> "Frozen":
        logits, features = engine.predict(weights, rows.inputs)
        return cls(Examples(features, rows.labels, rows.copies), logits)

    def __len__(self) -> int:
        return len(self.logits)

    def __getitem__(self, rows: Ints | Mask) -> "Frozen":
        return Frozen(self.examples[rows], self.logits[rows])

    def blended(self, head: Floats, blend: float) -> Floats:
        return self.logits + blend * head_logits(head, self.examples.inputs)


@dataclass(frozen=True)
class Term:
    """One batch's cross-entropy, times `strength`, as a function of the head."""

    features: Floats
    chances: Floats
    targets: Floats
    strength: float
    blend: float

    @cached_property
    def gradient(self) -> Floats:
        return self.pull_back(self.chances - self.targets)

    def pull_back(self, by_logit: Floats) -> Floats:
        scaled = by_logit * np.float32(self.strength * self.blend / BATCH)
        return np.concatenate([(scaled.T @ self.features).ravel(), scaled.sum(axis=0)])


Gradients = Callable[[Term, Term], tuple[Floats, Floats]]


def plain_gradients(retain: Term, forget: Term) -> tuple[Floats, Floats]:
    return retain.gradient, forget.gradient


def head_logits(head: Floats, features: Floats) -> Floats:
    """`head` is a (classes, width) matrix and then its bias, laid out like the main head."""
    width = features.shape[1]
    classes = len(head) // (width + 1)
    return features @ head[:-classes].reshape(classes, width).T + head[-classes:]


def decode_head(head: Tensor, like: Frozen) -> Floats:
    size = like.logits.shape[1] * (like.examples.inputs.shape[1] + 1)
    return head.decode(size) if head.data else np.zeros(size, np.float32)


def overwrite(
    retained: Frozen,
    forgotten: Frozen,
    classes: Classes,
    step: Overwrite,
    random: np.random.Generator,
    gradients: Gradients = plain_gradients,
) -> Overwritten:
    """Either kind of row may be missing, and then its gradient is zero."""
    start, momenta, width = decode_head(step.head, retained), step.momenta, len(classes.names)
    head, retain_momentum, forget_momentum = start.copy(), 0 * start, 0 * start
    retain_terms = _Terms(retained, _retain_targets(retained, step), step, 1.0, random)
    decoys = _decoys(forgotten, classes, step)
    forget_terms = _Terms(forgotten, decoys, step, step.strength, random)
    angles = []
    for number in range(step.steps):
        retain, forget = gradients(retain_terms.at(number, head), forget_terms.at(number, head))
        retain_momentum += (1 - momenta.retain) * (retain - retain_momentum)
        forget_momentum += (1 - momenta.forget) * (forget - forget_momentum)
        descent = momenta.forget_weight * forget_momentum + momenta.retain_weight * retain_momentum
        if step.proximal:
            descent += step.proximal * (head - start)
        head[:-width] *= 1 - step.learning_rate * WEIGHT_DECAY
        head -= step.learning_rate * descent
        if len(forgotten) and retain.any() and forget.any():
            angles.append(_angles(retain, forget, descent))
    alignment = Alignment(*np.mean(angles, axis=0).tolist()) if angles else None
    return Overwritten(Tensor.encode(head - start, step.head.codec), alignment)


def cosine(first: Floats, second: Floats) -> float:
    lengths = float(np.linalg.norm(first) * np.linalg.norm(second))
    return min(1.0, max(-1.0, float(first @ second) / lengths)) if lengths else 0.0


class _Terms:
    def __init__(
        self,
        rows: Frozen,
        targets: Floats,
        step: Overwrite,
        strength: float,
        random: np.random.Generator,
    ) -> None:
        self._rows, self._targets, self._blend, self._strength = rows, targets, step.blend, strength
        none = np.zeros((step.steps, 0), np.int64)
        self._draws = rows.examples.draw(random, step.steps, BATCH) if len(rows) else none

    def at(self, number: int, head: Floats) -> Term:
        batch, targets = self._rows[self._draws[number]], self._targets[self._draws[number]]
        chances = softmax(batch.blended(head, self._blend))
        return Term(batch.examples.inputs, chances, targets, self._strength, self._blend)


def _retain_targets(rows: Frozen, step: Overwrite) -> Floats:
    if step.calibrated:
        # The model's own outputs: a few skewed devices' labels would move the other classes.
        return softmax(rows.logits)
    return one_hot(rows.examples.labels, rows.logits.shape[1])


def _decoys(rows: Frozen, classes: Classes, step: Overwrite) -> Floats:
    """The wrong labels, as a distribution: the paper draws one from it for each row."""
    indices, labels = np.arange(len(classes.names)), rows.examples.labels[:, None]
    allowed = (indices != labels) & ~np.isin(indices, classes.masked)
    if not step.calibrated:
        return np.asarray(allowed / allowed.sum(axis=1, keepdims=True), np.float32)
    # An attack is overwritten only with attacks, or forgetting it would open a blind spot.
    alike = allowed & (np.isin(indices, classes.benign) == np.isin(labels, classes.benign))
    allowed = np.where(alike.any(axis=1, keepdims=True), alike, allowed)
    # The model's own second choice: uniform labels would flood the rare classes.
    return softmax(np.where(allowed, rows.logits, -np.inf).astype(np.float32))


def _angles(retain: Floats, forget: Floats, descent: Floats) -> list[float]:
    between = cosine(retain, forget)
    return [between < 0, between, cosine(descent, forget), cosine(descent, retain)]
