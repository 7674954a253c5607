"""Fit the feature encoder. Only the coordinator's seed rows may ever shape it."""

from collections import Counter

import numpy as np

from protocol.arrays import Floats
from protocol.model.encoder import Encoder, Flows, Quantiles, Schema, Vocabulary

_KNOTS = 129
_MOST_WORDS = 12


def fit_encoder(schema: Schema, flows: Flows, like: Encoder | None = None) -> Encoder:
    """With `like`, the new encoder has the same width."""
    if schema.shape:
        return Encoder(schema, [], [], (float(flows.numbers.min()), float(flows.numbers.max())))
    vocabularies = []
    for column, words in enumerate(flows.words.T):
        common = [word for word, _ in Counter(words).most_common(_MOST_WORDS)]
        slots = like.vocabularies[column].slots if like else len(common)
        vocabularies.append(Vocabulary(common[:slots], slots))
    return Encoder(schema, [_quantiles(values) for values in flows.numbers.T], vocabularies)


def _quantiles(values: Floats) -> Quantiles:
    """Halfway between rank among rows and rank among distinct values.

    Rank among rows alone would squeeze everything else together wherever one value dominates.
    """
    distinct, counts = np.unique(values, return_counts=True)
    by_row = (np.cumsum(counts) - counts / 2) / len(values)
    by_value = (np.arange(len(distinct)) + 0.5) / len(distinct)
    levels = by_row + by_value - 1
    chosen = np.unique(np.searchsorted(levels, np.linspace(levels[0], levels[-1], _KNOTS)))
    return Quantiles(
        distinct[chosen].astype("<f4").tobytes(), levels[chosen].astype("<f4").tobytes()
    )
