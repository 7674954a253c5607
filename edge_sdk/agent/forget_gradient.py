"""The device's part in `arfu`: describe its withdrawn rows, and compute their forget gradient."""

import numpy as np

from edge_sdk.common.learning.aux_head import head_logits
from edge_sdk.common.learning.runtime import Engine
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, one_hot, softmax
from protocol.model.manifest import Model
from protocol.wire.steps import Census, Commit

_CENTROID_ROWS = 2048


def census(engine: Engine, model: Model, rows: Examples) -> Census:
    classes = len(model.classes.names)
    _, features = engine.predict(model.weights, rows.inputs[:_CENTROID_ROWS])
    head = model.weights[-classes * (model.graphs.features + 1) :]
    logits = head_logits(head, features.mean(axis=0, keepdims=True))[0]
    likeliest = max(model.classes.live, key=lambda index: float(logits[index]))
    return Census(rows.counts(classes).tolist(), len(rows), likeliest)


def forget_gradient(
    engine: Engine, rows: Examples, step: Commit, random: np.random.Generator
) -> Floats:
    """Descending it lowers the probability of the rows' own labels."""
    weights, classes = step.weights.decode(engine.graphs.parameters), len(step.fleet_counts)
    total = np.zeros_like(weights)
    for drawn in rows.draw(random, step.steps, engine.graphs.batch):
        inputs, targets = rows.inputs[drawn], -one_hot(rows.labels[drawn], classes)
        if step.bounded:
            # The gradient of -log(1 - p / 2) is that of log p, times p / (2 - p).
            chances = softmax(engine.predict(weights, inputs)[0])
            targets *= chances / (2 - chances)
        total += engine.gradient(weights, inputs, targets, np.zeros_like(targets))
    return total / np.float32(step.steps)
