"""Classify flows with a released model."""

import numpy as np
from msgspec import Struct

from edge_sdk.runtime import runtime_for
from protocol.arrays import Floats, softmax
from protocol.encoder import Flows
from protocol.model import Classes, Model


class Detection(Struct, frozen=True, rename={"label": "class"}):
    line: int  # in the file, or the place among the given flows, from 1
    label: str  # the likeliest class
    score: float  # the probability that the flow is an attack of any class
    alert: bool
    model: str


def live_probabilities(logits: Floats, classes: Classes) -> Floats:
    masked = logits.copy()
    masked[:, classes.masked] = -np.inf
    return softmax(masked)


def probabilities(model: Model, flows: Flows, threads: int = 1) -> Floats:
    engine = runtime_for(model.graphs, threads)
    logits, _ = engine.predict(model.weights, model.encoder.encode(flows))
    return live_probabilities(logits, model.classes)


def detect(model: Model, flows: Flows, lines: list[int], threads: int = 1) -> list[Detection]:
    if not len(flows):
        return []
    classes, version = model.classes, str(model.version)
    chances = probabilities(model, flows, threads)
    scores = (1 - chances[:, classes.benign].sum(axis=1, dtype=np.float64)).clip(0, 1).round(4)
    return [
        Detection(line, classes.names[index], score, index not in classes.benign, version)
        for line, index, score in zip(
            lines, chances.argmax(axis=1).tolist(), scores.tolist(), strict=True
        )
    ]
