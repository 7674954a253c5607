"""DPLCP, the dual-path layer criticality probing: find the blocks that the task depends on,
and those that look poisoned.
"""

from typing import Literal

import numpy as np

from coordinator.models.neural.base import network_of
from coordinator.models.neural.network import to_numpy
from coordinator.training.environment import Environment
from coordinator.training.metrics import Predictions
from coordinator.unlearning.arfu import kernels
from coordinator.unlearning.arfu.anatomy import Anatomy
from coordinator.unlearning.arfu.mriva import Reference
from coordinator.unlearning.arfu.profiles import Profile
from edge_sdk.common.learning.inference import live_probabilities
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, Mask

Policy = Literal["protected", "suspect", "standard"]

_PROBE_ROWS = 2000


def critical_blocks(
    env: Environment, anatomy: Anatomy, weights: Floats, rows: Examples, profile: Profile
) -> Mask:
    rows, classes = (rows[env.random.permutation(len(rows))[:_PROBE_ROWS]], env.model.classes)
    arguments = network_of(env).tensors(weights, anatomy.outlets, rows.inputs)
    ablated = [
        Predictions(
            rows.labels, live_probabilities(logits, classes).argmax(axis=1), rows.copies, classes
        ).macro_f1()
        for logits in to_numpy(kernels.ablated_logits(network_of(env), *arguments))
    ]
    whole = Predictions.of(env.engine, weights, rows, classes).macro_f1()
    return np.array([whole - f1 >= profile.critical_drop for f1 in ablated])


def block_policies(
    anatomy: Anatomy, critical: Mask, gradient: Floats, reference: Reference, profile: Profile
) -> list[Policy]:
    if not profile.probing:
        return ["standard"] * len(critical)
    found = np.array(
        [_discrepancy(gradient[block], reference.mean[block]) for block in anatomy.blocks]
    )
    suspect = found >= profile.suspect_threshold
    if profile.suspicion == "over honest noise":
        # Against the discrepancy that sampling noise alone, at a right angle, would cause.
        noise = [reference.honest_distance(b) / _length(reference.mean[b]) for b in anatomy.blocks]
        ratios = found / (1 - 1 / np.sqrt(1 + np.square(noise)) + 1e-9)
        suspect = (ratios >= profile.suspect_threshold) & (ratios == ratios.max())
    return [
        "suspect" if s else "protected" if c else "standard"
        for s, c in zip(suspect, critical, strict=True)
    ]


def _length(vector: Floats) -> float:
    return float(np.linalg.norm(vector)) + 1e-12


def _discrepancy(first: Floats, second: Floats) -> float:
    return 1 - float(first @ second) / (_length(first) * _length(second))
