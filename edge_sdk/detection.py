"""Classify flows with a released model."""

import hashlib

import numpy as np
from msgspec import Struct

from edge_sdk.readers.flows import Batch
from edge_sdk.readers.origins import Origin
from edge_sdk.rows import packed
from edge_sdk.runtime import runtime_for
from protocol.arrays import Floats, Ints, softmax
from protocol.encoder import Flows
from protocol.model import Classes, Model


class Detection(Struct, frozen=True, rename={"label": "class"}, omit_defaults=True):
    line: int  # in the file, or the place among the given flows, from 1
    label: str
    score: float  # the probability that the flow is an attack of any class
    alert: bool
    model: str
    id: str  # a digest of its features, by which `label` finds it
    # Where the file has them:
    time: str | None = None
    src_ip: str | None = None
    src_port: int | None = None
    dest_ip: str | None = None
    dest_port: int | None = None
    flow_id: str | None = None  # the sensor's own


def live_probabilities(logits: Floats, classes: Classes) -> Floats:
    masked = logits.copy()
    masked[:, classes.masked] = -np.inf
    return softmax(masked)


def probabilities(model: Model, flows: Flows, threads: int = 1) -> Floats:
    engine = runtime_for(model.graphs, threads)
    logits, _ = engine.predict(model.weights, model.encoder.encode(flows))
    return live_probabilities(logits, model.classes)


def verdicts(model: Model, flows: Flows) -> Ints:
    return decide(probabilities(model, flows), model.classes, model.description.threshold)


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


def detect(model: Model, batch: Batch, threads: int = 1) -> list[Detection]:
    if not len(batch.flows):
        return []
    classes, version = model.classes, str(model.version)
    chances = probabilities(model, batch.flows, threads)
    return [
        Detection(
            line,
            classes.names[index],
            score,
            index not in classes.benign,
            version,
            hashlib.blake2b(numbers + words, digest_size=8).hexdigest(),
            origin.time or None,
            origin.src_ip or None,
            _port(origin.src_port),
            origin.dest_ip or None,
            _port(origin.dest_port),
            origin.flow_id or None,
        )
        for line, index, score, (numbers, words), origin in zip(
            batch.lines,
            decide(chances, classes, model.description.threshold).tolist(),
            attack_scores(chances, classes).round(4).tolist(),
            packed(batch.flows),
            batch.origins or [Origin()] * len(batch.lines),
            strict=True,
        )
    ]


def _port(cell: str) -> int | None:
    return int(cell) if cell.isdecimal() and len(cell) <= 5 else None
