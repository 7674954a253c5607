"""AHAG, the attention-head attribution graph: find the heads that serve both the leaving rows
and the rare classes, and slow them.
"""

from dataclasses import dataclass

import numpy as np

from coordinator.models.neural.base import network_of
from coordinator.models.neural.network import to_numpy
from coordinator.training.environment import Environment
from coordinator.unlearning.arfu import kernels
from coordinator.unlearning.arfu.anatomy import Anatomy
from coordinator.unlearning.arfu.profiles import Profile
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, Ints, Mask
from protocol.wire.steps import Census

_SAMPLE_ROWS = 500


@dataclass(frozen=True)
class Attribution:
    classes: Ints  # those that have validation rows
    by_head: Floats  # (classes, blocks, heads)
    fisher: Floats


@dataclass(frozen=True)
class Conflict:
    heads: Mask  # (blocks, heads)
    rates: Floats  # likewise


def attribute(env: Environment, anatomy: Anatomy, weights: Floats, rows: Examples) -> Attribution:
    classes = np.unique(rows.labels)
    by_class = (env.random.permutation(np.flatnonzero(rows.labels == c)) for c in classes)
    sample = rows[
        np.concatenate([found[: max(1, _SAMPLE_ROWS // len(classes))] for found in by_class])
    ]
    arguments = network_of(env).tensors(weights, sample.inputs, sample.labels, anatomy.heads)
    norms, fisher = map(to_numpy, kernels.sensitivities(network_of(env), *arguments))
    by_head = np.array([norms[sample.labels == label].mean(axis=0) for label in classes])
    return Attribution(classes, by_head, fisher)


def find_conflict(
    attribution: Attribution, census: Census, rare: list[int], profile: Profile
) -> Conflict:
    scorer = {"standardised": _standardised_score, "raw": _published_score}[profile.head_score]
    score = scorer(attribution, census, rare)
    excess = score - np.percentile(score, profile.conflict_percentile)
    sigmoid = (1 + np.tanh(excess * profile.sharpness / 2)) / 2
    rates = 1 - profile.attenuation * sigmoid if profile.attribution else np.ones_like(score)
    return Conflict(excess > 0, rates.astype(np.float32))


def _published_score(attribution: Attribution, census: Census, rare: list[int]) -> Floats:
    def strongest(classes: list[int]) -> Floats:
        chosen = attribution.by_head[np.isin(attribution.classes, classes)]
        return np.asarray((chosen if len(chosen) else attribution.by_head).max(axis=0))

    return strongest([census.centroid_class]) * strongest(rare)


def _standardised_score(attribution: Attribution, census: Census, rare: list[int]) -> Floats:
    """Raw norms mostly say how hard a class is and how large a head: both are taken out."""
    logs = np.log(attribution.by_head + 1e-12)
    logs -= logs.mean(axis=(1, 2), keepdims=True)
    logs -= logs.mean(axis=0)
    counts = np.array(census.counts)[attribution.classes] + 1e-9
    score = _standard(np.average(logs, axis=0, weights=counts))
    if (is_rare := np.isin(attribution.classes, rare)).any():
        score = _standard(score + _standard(logs[is_rare].max(axis=0)))
    return score


def _standard(values: Floats) -> Floats:
    return np.asarray((values - values.mean()) / (values.std() + 1e-12), np.float32)
