"""AHAG: find the heads that serve both the leaving rows and the rare classes, and slow them."""

from dataclasses import dataclass

import numpy as np

from coordinator.learning.context import Context
from coordinator.methods.arfu import kernels
from coordinator.methods.arfu.anatomy import Anatomy
from coordinator.methods.arfu.profiles import Profile
from coordinator.networks.network import to_numpy
from edge_sdk.training import Examples
from protocol.arrays import Floats, Ints, Mask
from protocol.steps import Census

_SAMPLE_ROWS = 500
_SHARPNESS = 3.0  # of the sigmoid, per standard deviation of the conflict score


@dataclass(frozen=True)
class Attribution:
    classes: Ints  # those that have validation rows
    by_head: Floats  # (classes, blocks, heads)
    fisher: Floats


@dataclass(frozen=True)
class Conflict:
    heads: Mask  # (blocks, heads)
    rates: Floats  # likewise


def attribute(context: Context, anatomy: Anatomy, weights: Floats, rows: Examples) -> Attribution:
    classes = np.unique(rows.labels)
    by_class = (context.random.permutation(np.flatnonzero(rows.labels == c)) for c in classes)
    sample = rows[
        np.concatenate([found[: max(1, _SAMPLE_ROWS // len(classes))] for found in by_class])
    ]
    arguments = context.network.tensors(weights, sample.inputs, sample.labels, anatomy.heads)
    norms, fisher = map(to_numpy, kernels.sensitivities(context.network, *arguments))
    by_head = np.array([norms[sample.labels == label].mean(axis=0) for label in classes])
    return Attribution(classes, by_head, fisher)


def find_conflict(
    attribution: Attribution, census: Census, rare: list[int], profile: Profile
) -> Conflict:
    score = (_standardised_score if profile.calibrated else _published_score)(
        attribution, census, rare
    )
    excess = score - np.percentile(score, profile.conflict_percentile)
    sigmoid = (1 + np.tanh(excess * (_SHARPNESS if profile.calibrated else 1) / 2)) / 2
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
