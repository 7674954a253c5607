"""The conflict graph: which withdrawals may run together, and which goes first."""

from collections.abc import Sequence

import numpy as np

from coordinator.audit.utility import LEAST_ROWS, supported_classes
from coordinator.training.environment import Environment
from coordinator.training.metrics import Predictions
from protocol.arrays import Floats, Mask

_RESAMPLES = 1000


def jaccard(first: Mask, second: Mask) -> float:
    return float((first & second).sum() / max((first | second).sum(), 1))


def next_wave(heads: Sequence[Mask], thin: Sequence[set[int]], threshold: float) -> list[int]:
    """The unconnected requests, and of each connected group the one with most conflict mass.

    `thin` holds the poorly validated rare classes that each touches; sharing one connects too.
    """
    overlap = np.array([[jaccard(first, second) for second in heads] for first in heads])
    linked = (overlap > threshold) | np.array([[bool(a & b) for b in thin] for a in thin])
    reach = linked | np.eye(len(heads), dtype=bool)
    for middle in range(len(heads)):
        reach |= np.outer(reach[:, middle], reach[middle])
    mass = overlap.sum(axis=1) - overlap.diagonal()
    return sorted({int(np.flatnonzero(group)[mass[group].argmax()]) for group in reach})


def thin_classes(env: Environment) -> set[int]:
    """The rare ones with too few validation rows to be vouched for: the paper's fallback."""
    supported = supported_classes(env.validation_rows(env.model.encoder).labels)
    return set(env.rare_classes) - set(supported) - set(env.excluded_classes())


def thin_class_notes(env: Environment, weights: Floats) -> list[str]:
    model, notes = env.model, []
    rows = env.validation_rows(model.encoder)
    for index in sorted(thin_classes(env)):
        hits = (
            Predictions.of(env.engine, weights, rows[rows.labels == index], model.classes).predicted
            == index
        )
        note = (
            f"{model.classes.names[index]} has {len(hits)} validation rows, under {LEAST_ROWS}, "
            "so its recall is outside the claim"
        )
        if len(hits):
            means = np.random.default_rng(0).choice(hits, (_RESAMPLES, len(hits))).mean(axis=1)
            low, high = np.quantile(means, [0.025, 0.975])
            note += f" ({hits.mean():.0%}; bootstrap interval {low:.0%} to {high:.0%})"
        notes.append(note + ".")
    return notes
