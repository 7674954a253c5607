"""Judge a candidate beside the installed model, on rows that neither was trained on."""

from collections import Counter

import numpy as np

from edge_sdk.common.learning.inference import attack_scores, probabilities, verdicts
from edge_sdk.store.folder import DeviceStore
from protocol.model.manifest import Predictor
from protocol.wire.steps import MOST_JUDGED, SCORE_EDGES, Cell, Gauged, Scores


def score(
    store: DeviceStore, installed: Predictor, candidate: Predictor, excluded: list[int]
) -> Scores:
    """Only counts leave the device. A row counts once, however often it was seen."""
    counts, threads = Counter[tuple[int, int, int]](), store.limits.threads
    is_same = candidate.description == installed.description
    for label in candidate.classes.masking(excluded).live:
        for flows in store.rows.sample(label, MOST_JUDGED, held_out=True):
            before = verdicts(installed, flows, threads).tolist()
            after = before if is_same else verdicts(candidate, flows, threads).tolist()
            counts.update((label, *pair) for pair in zip(before, after, strict=True))
    return Scores([Cell(*answers, rows) for answers, rows in sorted(counts.items())])


def gauge(store: DeviceStore, candidate: Predictor, excluded: list[int]) -> Gauged:
    counts, classes = Counter[int](), candidate.classes
    for label in set(classes.benign) & set(classes.masking(excluded).live):
        for flows in store.rows.sample(label, MOST_JUDGED - counts.total(), held_out=True):
            scores = attack_scores(probabilities(candidate, flows, store.limits.threads), classes)
            counts.update(np.searchsorted(SCORE_EDGES, scores).tolist())
    return Gauged(sorted(counts.items()))
