"""Baselines in which the leaving device climbs its own loss. Each trusts it to do so."""

import numpy as np

from benchmarks.suites.methods.lab import Lab
from coordinator.training.learning_rates import LocalTraining
from coordinator.unlearning.arfu.anatomy import Anatomy
from edge_sdk.common.learning.aux_head import cosine
from edge_sdk.common.learning.training import Adam
from protocol.arrays import Floats, Ints, softmax

_STEPS = 40
_COALITIONS = 96


def pga(lab: Lab, rate: float) -> Floats:
    """Projected gradient ascent, from the model that the others would have made."""
    weights, share = lab.weights, lab.shares(with_leaver=True)[lab.leaver]
    last = lab.update(
        lab.leaver, weights, LocalTraining(0.1 * lab.env.recipe.learning_rate, _STEPS)
    )
    centre = weights - share / (1 - share) * last
    fresh = [np.sum((centre - lab.network.initial_weights(seed)) ** 2) for seed in range(10)]
    radius, moved, momentum = float(np.sqrt(np.mean(fresh) / 3)), 0 * centre, 0 * centre
    for _ in range(_STEPS):
        gradient = lab.gradient(centre + moved, *lab.batch(lab.rows[lab.leaver]))
        momentum = 0.9 * momentum + _within(gradient, 5)
        moved = _within(moved + rate * momentum, radius)
    lab.exchange(lab.leaver, moved)
    return lab.recover(centre + moved)


def usp(lab: Lab, rate: float) -> Floats:
    """Adapted: ascent on the 30% of heads and units that do most for the leaver's rows."""
    weights, rows, groups = lab.weights, lab.rows[lab.leaver], _groups(lab)
    sample = rows[rows.draw(lab.random, 256)]
    # Coalitions of every size are equally likely, so each difference estimates a Shapley value.
    kept = lab.random.random((_COALITIONS, len(groups))) < lab.random.random((_COALITIONS, 1))
    fits = []
    for coalition in kept:
        masked = weights.copy()
        for absent in np.flatnonzero(~coalition):
            masked[groups[absent]] = 0
        chances = lab.chances(masked, sample.inputs)[np.arange(len(sample)), sample.labels]
        fits.append(np.log(chances + 1e-9).mean())
    values = (kept - kept.mean(axis=1, keepdims=True)).T @ (fits - np.mean(fits))
    chosen = np.concatenate([groups[i] for i in np.argsort(-values)[: int(0.3 * len(groups))]])
    for _ in range(_STEPS):
        weights[chosen] += rate * _within(lab.gradient(weights, *lab.batch(rows)), 5)[chosen]
    lab.exchange(lab.leaver, weights)
    return lab.recover(weights)


def unlearn_guard(lab: Lab, rate: float) -> Floats:
    """As the ARFU-IDS paper simplifies it: a step counts if the validation rows agree with it."""
    weights = lab.weights
    for _ in range(20):
        gradient = lab.mean_gradient(weights, lab.rows[lab.leaver])
        lab.exchange(lab.leaver, gradient)
        if cosine(gradient, lab.mean_gradient(weights, lab.validation)) >= 0.6:
            weights += rate * _within(gradient, 5)
    return lab.recover(weights)


def fed_osd(lab: Lab, length: float) -> Floats:
    """Descent of a bounded forget loss, at a right angle to the other parties' gradients."""
    weights = lab.weights
    for _ in range(5):
        others = np.stack([lab.mean_gradient(weights, lab.rows[name]) for name in lab.shares()])
        forget = np.zeros_like(weights)
        for inputs, targets in (lab.batch(lab.rows[lab.leaver]) for _ in range(8)):
            chances = lab.chances(weights, inputs)
            forget -= lab.gradient(weights, inputs, targets * chances / (2 - chances))
        forget -= others.T @ np.linalg.lstsq(others.T, forget)[0]
        weights -= length * forget / (np.linalg.norm(forget) + 1e-12)
        for name in lab.rows:
            lab.exchange(name, weights)
    return lab.recover(weights)


def fed_quit(lab: Lab, rate: float) -> Floats:
    """The leaver distils from the model, with each row's true logit set to its lowest."""
    teacher, weights = lab.weights, lab.weights
    adam = Adam(len(weights))
    for _ in range(_STEPS):
        inputs, truth = lab.batch(lab.rows[lab.leaver])
        logits, _ = lab.env.engine.predict(teacher, inputs)
        targets = softmax(np.where(truth > 0, logits.min(axis=1, keepdims=True), logits))
        weights -= adam.direction(lab.gradient(weights, inputs, targets), rate)
    lab.exchange(lab.leaver, weights)
    return lab.recover(weights)


def _within(vector: Floats, length: float) -> Floats:
    return vector * np.float32(min(1.0, length / (float(np.linalg.norm(vector)) + 1e-12)))


def _groups(lab: Lab) -> list[Ints]:
    anatomy = Anatomy.of(lab.network)
    heads = [head.ravel() for block in anatomy.heads for head in block] if anatomy else []
    widening = (p for n, p in lab.layers.items() if n.endswith(("widen.weight", "hidden.weight")))
    return [*heads, *(unit for places in widening for unit in places)]
