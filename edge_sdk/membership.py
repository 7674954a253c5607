"""Offline LiRA: can a model's confidence tell its training rows from rows that it never saw?"""

from collections.abc import Sequence

import numpy as np

from edge_sdk.runtime import Engine
from edge_sdk.training import Examples
from protocol.arrays import Floats, Ints
from protocol.steps import Exposure

_MOST_ROWS = 1500  # on each side; stored rows come in random order


def exposure(
    engine: Engine,
    shadows: Sequence[Floats],
    targets: tuple[Floats, Floats],
    members: Examples,
    others: Examples,
) -> Exposure:
    """For the two `targets`, before and after unlearning. `shadows` saw none of the rows."""
    members, others = (rows[np.arange(min(len(rows), _MOST_ROWS))] for rows in (members, others))
    others = others[np.isin(others.labels, members.labels)]
    if not len(others):
        return Exposure(0.5, 0.5, error=0.5)
    rows = Examples.concatenate([members, others])
    expected = np.mean([_confidence(engine, shadow, rows) for shadow in shadows], axis=0)
    # With one pooled variance, the likelihood ratio orders rows exactly as this difference does.
    before, after = (_confidence(engine, weights, rows) - expected for weights in targets)
    area, error = matched_auc(before, rows.labels, len(members))
    return Exposure(area, matched_auc(after, rows.labels, len(members))[0], error)


def matched_auc(scores: Floats, labels: Ints, members: int) -> tuple[float, float]:
    """Within each class, so that the class mix gives nothing away. The first rows are members."""
    areas, variances, weights = [], [], []
    for label in np.intersect1d(labels[:members], labels[members:]):
        inside = scores[:members][labels[:members] == label]
        outside = np.sort(scores[members:][labels[members:] == label])
        ranks = np.searchsorted(outside, inside, "left") + np.searchsorted(outside, inside, "right")
        n, m = len(inside), len(outside)
        areas.append(ranks.mean() / (2 * m))
        variances.append((n + m + 1) / (12 * n * m))
        weights.append(n * m / (n + m + 1))  # inversely to the variance
    shares = np.array(weights) / sum(weights)
    return min(1.0, float(shares @ areas)), float(np.sqrt(shares**2 @ variances))


def _confidence(engine: Engine, weights: Floats, rows: Examples) -> Floats:
    """The logit of the probability of each row's label."""
    logits, _ = engine.predict(weights, rows.inputs)
    own = np.arange(len(rows)), rows.labels
    own_logits, logits[own] = logits[own], -np.inf
    return np.asarray(own_logits - np.logaddexp.reduce(logits, axis=1))
