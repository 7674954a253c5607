"""The fallback for rare classes that have too few validation rows to be vouched for."""

import numpy as np

from coordinator.audit.utility import LEAST_ROWS, supported_classes
from coordinator.learning.context import Context
from coordinator.learning.metrics import Answers
from protocol.arrays import Floats

_RESAMPLES = 1000


def thin_classes(context: Context) -> set[int]:
    store = context.store
    supported = supported_classes(context.validation_rows(store.model.encoder).labels)
    return set(store.config.rare) - set(supported) - set(store.excluded_classes())


def thin_class_notes(context: Context, weights: Floats) -> list[str]:
    model, notes = context.store.model, []
    rows = context.validation_rows(model.encoder)
    for index in sorted(thin_classes(context)):
        hits = (
            Answers.of(context.engine, weights, rows[rows.labels == index], model.classes).predicted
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
