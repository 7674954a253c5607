"""Made-up flows, for a demo without data. Figures on them say nothing about real traffic."""

import numpy as np

from coordinator.data.dataset import Dataset
from protocol.encoder import Flows, Schema
from protocol.model import Classes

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


def synthetic_dataset(rows: int, seed: int) -> Dataset:
    """Each class is a mixture of log-normal clouds. The seed changes the rows, not the clouds."""
    names, width = list(_SHARES), len(SCHEMA.numeric)
    world, random = np.random.default_rng(0), np.random.default_rng(seed)
    centres = world.normal(0, 1.0, (len(names), 1, width)) + world.normal(
        0, 0.9, (len(names), _MODES, width)
    )
    protocols = world.choice(["tcp", "udp", "icmp"], (len(names), _MODES), p=[0.6, 0.3, 0.1])
    labels = random.choice(len(names), rows, p=list(_SHARES.values()))
    modes = random.integers(_MODES, size=rows)
    numbers = np.exp(4 + centres[labels, modes] + random.normal(0, 0.9, (rows, width)))
    flows = Flows(
        numbers.round(2).astype(np.float32),
        protocols[labels, modes].astype(object)[:, None],
        np.array(names, object)[labels],
    )
    return Dataset("synthetic flows", SCHEMA, flows, Classes(names, [0]), ["BruteForce"], {})
