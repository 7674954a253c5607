"""From a model's logits to its probabilities and verdicts."""

import math

import numpy as np

from edge_sdk.common.learning.runtime import runtime_of
from protocol.arrays import Floats, Ints, softmax
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Predictor

DETECTS_NOTHING = (
    "DETECTS NOTHING, since the fleet has learned no attack yet. Only flows like this site's own "
    "labelled attacks raise alerts, until the operator runs `rescind train`"
)


def live_probabilities(logits: Floats, classes: Classes) -> Floats:
    if classes.masked:
        logits = logits.copy()
        logits[:, classes.masked] = -np.inf
    return softmax(logits)


def probabilities(model: Predictor, flows: Flows, threads: int = 1) -> Floats:
    return live_probabilities(_logits(model, model.encoder.encode(flows), threads), model.classes)


def answers_to(model: Predictor, inputs: Floats, threads: int = 1) -> list[tuple[int, float]]:
    """Each encoded row's verdict and attack score."""
    logits, classes = _logits(model, inputs, threads), model.classes
    threshold = model.description.threshold
    # A forest's scores tie with its threshold, so there the last bit counts.
    if len(logits) == 1 and not model.encoder.forest:
        return [_answer_to_one(logits.tolist()[0], classes, threshold)]
    chances = live_probabilities(logits, classes)
    given, scores = decide(chances, classes, threshold), attack_scores(chances, classes)
    return list(zip(given.tolist(), scores.tolist(), strict=True))


def _answer_to_one(
    logits: list[float], classes: Classes, threshold: float | None
) -> tuple[int, float]:
    """Without numpy, whose calls would take half as long as the network."""
    for index in classes.masked:
        logits[index] = -math.inf
    best = logits.index(peak := max(logits))
    odds = [math.exp(logit - peak) for logit in logits]
    whole = sum(odds)
    for index in classes.benign:
        odds[index] = 0
    score = sum(odds) / whole
    if threshold is not None:
        side = (
            index for index in classes.live if (index not in classes.benign) == (score > threshold)
        )
        best = max(side, key=logits.__getitem__, default=0)
    return best, score


def _logits(model: Predictor, inputs: Floats, threads: int) -> Floats:
    return runtime_of(model, threads).logits(model.weights, inputs)


def detects_nothing(model: Predictor) -> bool:
    """Whether it is a forest that no row of an attack class has taught."""
    classes = model.classes
    if not (model.encoder.forest and classes.benign):
        return False
    attacks = [index for index in classes.live if index not in classes.benign]
    return not model.weights.reshape(-1, len(classes.names))[:, attacks].any()


def verdicts(model: Predictor, flows: Flows, threads: int = 1) -> Ints:
    return decide(probabilities(model, flows, threads), model.classes, model.description.threshold)


def attack_scores(chances: Floats, classes: Classes) -> np.ndarray:
    attacks = [index for index in range(chances.shape[1]) if index not in classes.benign]
    return np.asarray(np.minimum(chances.take(attacks, 1).sum(axis=1, dtype=np.float64), 1))


def decide(chances: Floats, classes: Classes, threshold: float | None) -> Ints:
    """The likeliest class; with a threshold, the likeliest on the side that the score falls on."""
    if threshold is not None:
        is_attack = np.array([index not in classes.benign for index in range(len(classes.names))])
        allowed = (attack_scores(chances, classes) > threshold)[:, None] == is_attack
        allowed[:, classes.masked] = False
        chances = np.where(allowed, chances, -1)
    return np.asarray(chances.argmax(axis=1))
