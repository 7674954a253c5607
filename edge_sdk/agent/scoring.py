"""Judge a candidate beside the installed model, on rows that neither was trained on."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from edge_sdk.common.learning.inference import (
    attack_scores,
    decide,
    live_probabilities,
    probabilities,
    verdicts,
)
from edge_sdk.common.learning.runtime import runtime_of
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.site_model import site_model
from protocol.arrays import Ints
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Model, Predictor
from protocol.wire.steps import MOST_JUDGED, SCORE_EDGES, Cell, Gauged, Scores


def score(
    store: DeviceStore, installed: Predictor, candidate: Predictor, excluded: list[int]
) -> Scores:
    threads, is_same = store.limits.threads, candidate.description == installed.description

    def answers(flows: Flows) -> tuple[Ints, Ints]:
        before = verdicts(installed, flows, threads)
        return before, before if is_same else verdicts(candidate, flows, threads)

    return _scores(store, installed.classes.masking(excluded), answers)


def score_correction(store: DeviceStore, model: Model, excluded: list[int]) -> Scores:
    return _scores(store, model.classes.masking(excluded), site_model(store, model).verdicts)


def score_withdrawn(
    store: DeviceStore, installed: Predictor, candidate: Predictor, withdrawal: str
) -> Scores:
    if not withdrawal or store.withdrawals.get(withdrawal) is None:
        return Scores([])

    def answers(model: Predictor) -> tuple[list[int], list[int]]:
        rows = store.rows.examples(model.encoder, withdrawal=withdrawal)
        rows = rows[np.arange(len(rows)) < MOST_JUDGED]
        logits, _ = runtime_of(model, store.limits.threads).predict(model.weights, rows.inputs)
        chances = live_probabilities(logits, model.classes)
        given = decide(chances, model.classes, model.description.threshold)
        return rows.labels.tolist(), given.tolist()

    counts = Counter(zip(*answers(installed), answers(candidate)[1], strict=True))
    return Scores([Cell(*key, rows) for key, rows in sorted(counts.items())])


def gauge(store: DeviceStore, candidate: Predictor, excluded: list[int]) -> Gauged:
    counts, classes = Counter[int](), candidate.classes
    for label in set(classes.benign) & set(classes.masking(excluded).live):
        for flows in store.rows.sample(label, MOST_JUDGED - counts.total(), held_out=True):
            scores = attack_scores(probabilities(candidate, flows, store.limits.threads), classes)
            counts.update(np.searchsorted(SCORE_EDGES, scores).tolist())
    return Gauged(sorted(counts.items()))


def _scores(
    store: DeviceStore, classes: Classes, answers: Callable[[Flows], tuple[Ints, Ints]]
) -> Scores:
    """Only counts leave the device. A row counts once, however often it was seen."""
    counts = Counter[tuple[int, int, int]]()
    for label in classes.live:
        for flows in store.rows.sample(label, MOST_JUDGED, held_out=True):
            before, after = (each.tolist() for each in answers(flows))
            counts.update((label, *pair) for pair in zip(before, after, strict=True))
    return Scores([Cell(*answers, rows) for answers, rows in sorted(counts.items())])
