"""Membership attacks: can a model's confidence tell its training rows from unseen ones?"""

from collections.abc import Iterable

import numpy as np

from edge_sdk.common.learning.runtime import Engine
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, Ints, log_softmax
from protocol.wire.steps import Familiarity

_MOST_ROWS = 1000  # on each side; stored rows come in random order


def sample(rows: Examples) -> Examples:
    return rows[np.arange(min(len(rows), _MOST_ROWS))]


class Attack:
    """Offline LiRA. `shadows` are models that saw neither the `members` nor the `others`."""

    def __init__(
        self, engine: Engine, shadows: Iterable[Floats], members: Examples, others: Examples
    ) -> None:
        members = sample(members)
        counts = np.bincount(members.labels)
        # As many others of each class as there are members, or more if members are few.
        quotas = counts * (_MOST_ROWS // len(members))
        matched = [np.flatnonzero(others.labels == c)[:quota] for c, quota in enumerate(quotas)]
        self._engine, self._members = engine, len(members)
        self._rows = Examples.concatenate([members, others[np.concatenate(matched)]])
        self._expected = np.mean([self._confidence(shadow) for shadow in shadows], axis=0)

    def auc(self, weights: Floats) -> tuple[float, float]:
        """The area under the ROC curve, and its standard error if the attack is only guessing."""
        if len(self._rows) == self._members:
            return 0.5, 0.5
        # With one pooled variance, the likelihood ratio orders rows as this difference does.
        scores = self._confidence(weights) - self._expected
        return matched_auc(scores, self._rows.labels, self._members)

    def _confidence(self, weights: Floats) -> Floats:
        """The logit of the probability of each row's label."""
        logits, _ = self._engine.predict(weights, self._rows.inputs)
        own = np.arange(len(logits)), self._rows.labels
        own_logits, logits[own] = logits[own], -np.inf
        return np.asarray(own_logits - np.logaddexp.reduce(logits, axis=1))


def familiarity(logits: Floats, labels: Ints, members: int) -> Familiarity:
    """By confidence alone, as FedDAM tests it. The first rows are members.

    Both sides must have the same classes. The others are weighted to the members' class mix.
    """
    losses = -log_softmax(logits)[np.arange(len(labels)), labels]
    inside, outside = labels[:members], labels[members:]
    weights = np.bincount(inside)[outside] / np.bincount(outside)[outside]
    threshold = np.quantile(losses[members:], 0.01, weights=weights, method="inverted_cdf")
    return Familiarity(
        loss=float(losses[:members].mean()),
        held_out_loss=float(np.average(losses[members:], weights=weights)),
        auc=matched_auc(-losses, labels, members)[0],
        true_positives=float((losses[:members] < threshold).mean()),
    )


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
