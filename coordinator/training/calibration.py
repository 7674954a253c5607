"""Fit the alert threshold to a false-alarm budget on the sites' held-back benign rows."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np

from coordinator.fleet.dispatcher import Timeout
from coordinator.store.folder import Store
from coordinator.training.environment import Environment
from coordinator.training.release import rows_needed
from coordinator.training.sites import ask_each, judging
from protocol.arrays import Ints
from protocol.errors import Rejected
from protocol.model.manifest import Predictor
from protocol.parsing import unpack
from protocol.wire.steps import MOST_JUDGED, SCORE_EDGES, Gauge, Gauged

Candidate = TypeVar("Candidate", bound=Predictor)

_REPLY = msgspec.msgpack.Decoder(Gauged)
_MOST_KEPT = 8
_LEAST_SITES = 3  # for one to be overruled
_OTHERS_SHARE = 0.1  # of the budget


def calibrated(
    store: Store, env: Environment, sign: Callable[[], Candidate], timeout: Timeout
) -> Candidate:
    """What `sign` gives, once the sites have said which threshold those weights need, if any."""
    candidate = sign()
    if store.site_thresholds is None or not (percent := store.alarm_budget):
        return candidate
    threshold, _ = fit(env, candidate, percent, timeout)
    with store.database.transaction():
        if (known := store.site_thresholds) is not None:
            known.pop(candidate.scoring_digest, None)
            known[candidate.scoring_digest] = threshold
            store.site_thresholds = dict(list(known.items())[-_MOST_KEPT:])
    return sign()


def fit(
    env: Environment, candidate: Predictor, percent: float, timeout: Timeout
) -> tuple[float | None, int]:
    """The threshold, unless the rows are too few for it, and how many they are."""
    sites = list(ask_each(env, judging(Gauge, env, candidate), _histogram, timeout).values())
    rows = int(np.sum(sites))
    return (threshold_for(np.array(sites), percent) if rows >= rows_needed(percent) else None), rows


def threshold_for(sites: Ints, percent: float) -> float:
    """A split-conformal quantile. A lying site could switch alerts off by claiming high scores, so
    none may push it past where the others would use a tenth of the budget.
    """
    pooled = sites.sum(axis=0)
    edges = [_edge(pooled, percent)]
    if np.count_nonzero(sites.any(axis=1)) >= _LEAST_SITES:
        others = (pooled - site for site in sites)
        enough = (rows for rows in others if rows.sum() >= rows_needed(percent))
        edges += [_edge(rows, percent * _OTHERS_SHARE) for rows in enough]
    return SCORE_EDGES[min(edges)]


def _edge(rows: Ints, percent: float) -> int:
    total = int(rows.sum())
    return int(np.searchsorted(rows.cumsum(), min(total, (1 - percent / 100) * (total + 1))))


def _histogram(data: bytes) -> Ints:
    counted, rows = dict(unpack(data, _REPLY).rows), np.zeros(len(SCORE_EDGES), np.int64)
    if sum(counted.values()) > MOST_JUDGED:
        raise Rejected("oversized", "too many rows were scored")
    rows[list(counted)] = list(counted.values())
    return rows
