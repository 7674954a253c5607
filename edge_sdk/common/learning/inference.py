"""From a model's logits to its probabilities and verdicts."""

import numpy as np

from edge_sdk.common.learning.runtime import runtime_for
from protocol.arrays import Floats, Ints, softmax
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Predictor


def live_probabilities(logits: Floats, classes: Classes) -> Floats:
    masked = logits.copy()
    masked[:, classes.masked] = -np.inf
    return softmax(masked)


def probabilities(model: Predictor, flows: Flows, threads: int = 1) -> Floats:
    inputs = model.encoder.encode(flows)
    if model.encoder.forest:  # its graph is this sum, for which onnxruntime would take 11 MiB
        table = model.weights.reshape(model.encoder.leaves, -1)
        logits = np.zeros((len(inputs), table.shape[1]), np.float32)
        for leaves in inputs.T.astype(np.int64):
            logits += table[leaves]
    else:
        logits, _ = runtime_for(model.graphs, threads).predict(model.weights, inputs)
    return live_probabilities(logits, model.classes)


def verdicts(model: Predictor, flows: Flows, threads: int = 1) -> Ints:
    return decide(probabilities(model, flows, threads), model.classes, model.description.threshold)


def attack_scores(chances: Floats, classes: Classes) -> np.ndarray:
    attacks = np.delete(chances, classes.benign, axis=1)
    return np.asarray(attacks.sum(axis=1, dtype=np.float64).clip(0, 1))


def decide(chances: Floats, classes: Classes, threshold: float | None) -> Ints:
    """The likeliest class; with a threshold, the likeliest on the side that the score falls on."""
    if threshold is not None:
        is_attack = ~np.isin(np.arange(len(classes.names)), classes.benign)
        allowed = (attack_scores(chances, classes) > threshold)[:, None] == is_attack
        allowed[:, classes.masked] = False
        chances = np.where(allowed, chances, -1)
    return np.asarray(chances.argmax(axis=1))
