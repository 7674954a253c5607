"""The benchmark split: 60% on devices, 20% with the coordinator, 20% for testing."""

from dataclasses import dataclass

import numpy as np

from coordinator.data.dataset import Dataset
from coordinator.data.splitting import deal, distinct
from protocol.encoder import Flows

FOLDS = 5
_MOSTLY_COPIES = 0.5


@dataclass(frozen=True)
class Split:
    devices: list[Flows]
    coordinator: Flows
    test: Flows


def split(
    dataset: Dataset, devices: int, seed: int, *, fold: int | None = None, skew: float = 0.5
) -> Split:
    """Classes go to devices by a Dirichlet(`skew`) draw. The five folds' test rows are disjoint."""
    flows, unique = dataset.flows, distinct(dataset.flows)[0]
    if len(unique) < _MOSTLY_COPIES * len(flows):
        flows = unique  # or a handful of repeated vectors would decide every figure
    folding = np.random.default_rng(seed if fold is None else 0)
    parts = (deal(flows, lambda: [1 / FOLDS] * FOLDS, folding) - (fold or 0)) % FOLDS
    pool, random = flows[parts >= 2], np.random.default_rng([seed, fold or 0])
    return Split(among_devices(pool, devices, skew, random), flows[parts == 0], flows[parts == 1])


def among_devices(
    flows: Flows, devices: int, skew: float, random: np.random.Generator
) -> list[Flows]:
    owners = deal(flows, lambda: random.dirichlet([skew] * devices), random)
    return [flows[owners == device] for device in range(devices)]
