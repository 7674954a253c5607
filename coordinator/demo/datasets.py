"""The flows of the demo and the benchmarks: where they come from, and how they are split."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from coordinator.data.dataset import Dataset
from coordinator.data.splitting import deal, distinct
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes

UNSW_NB15, RT_IOT2022 = "unsw-nb15.csv.gz", "rt-iot2022.csv.gz"


def data_file(name: str) -> Path:
    return Path(os.environ.get("RESCIND_DATA", "../shared/data")) / name


FOLDS = 5
_MOSTLY_COPIES = 0.5


@dataclass(frozen=True)
class Split:
    """60% on devices, 20% with the coordinator, and 20% for testing."""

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


SCHEMA = Schema(
    [
        f"{side}_{what}"
        for side in ("sent", "received")
        for what in ("bytes", "packets", "gap", "jitter", "window", "burst")
    ],
    ["protocol"],
    "label",
)
_SHARES = {"Benign": 0.45, "Botnet": 0.1, "BruteForce": 0.04, "Flood": 0.25, "Scan": 0.16}
_MODES = 6


def synthetic_dataset(rows: int, seed: int, spread: float = 0.9) -> Dataset:
    """Made-up flows, whose figures say nothing about real traffic.

    Each class is a mixture of log-normal clouds. The seed changes the rows, not the clouds.
    """
    names, width = list(_SHARES), len(SCHEMA.numeric)
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    centres = world.normal(0, 1.0, (len(names), 1, width)) + world.normal(
        0, 0.9, (len(names), _MODES, width)
    )
    protocols = world.choice(["tcp", "udp", "icmp"], (len(names), _MODES), p=[0.6, 0.3, 0.1])
    labels = random.choice(len(names), rows, p=list(_SHARES.values()))
    modes = random.integers(_MODES, size=rows)
    numbers = np.exp(4 + centres[labels, modes] + random.normal(0, spread, (rows, width)))
    flows = Flows(
        numbers.round(2).astype(np.float32),
        protocols[labels, modes].astype(object)[:, None],
        np.array(names, object)[labels],
    )
    return Dataset("synthetic flows", SCHEMA, flows, Classes(names, [0]), ["BruteForce"], {})
