"""Who taught a network its wrong answers?

One backward pass says how the wrong lead changes with the weights, and so with each ledger entry.
Skewed sites' entries are large and cancel each other, so only their directions are compared. And an
honest site keeps pulling the way that it always has, so only what is new in the last run counts.
"""

import numpy as np

from coordinator.models.family import Attribution, Mistakes
from coordinator.store.ledger import Drafting
from edge_sdk.common.learning.runtime import Engine
from protocol.arrays import Floats


def attribute(engine: Engine, ledger: Drafting, mistakes: Mistakes) -> Attribution:
    model, directions = mistakes.model, mistakes.directions()
    slope = lead_gradient(engine, model.weights, model.encoder.encode(mistakes.flows), directions)
    leads = {
        owner: float(_unit(added - added @ _unit(earlier) * _unit(earlier)) @ slope)
        for owner, earlier, added in ledger.latest_changes()
    }
    return Attribution(leads, is_taught=max(leads.values(), default=0) > 0)


def _unit(vector: Floats) -> Floats:
    return np.asarray(vector / (np.linalg.norm(vector) or 1))


def lead_gradient(engine: Engine, weights: Floats, inputs: Floats, directions: Floats) -> Floats:
    """Of the mean lead. With targets that sum to zero, cross-entropy is minus that lead."""
    batch, total = engine.graphs.batch, np.zeros_like(weights)
    for start in range(0, len(inputs), batch):
        rows = np.arange(start, start + batch)
        targets = directions[rows % len(inputs)] * (rows < len(inputs))[:, None]
        total -= engine.gradient(
            weights, inputs[rows % len(inputs)], targets, np.zeros_like(targets)
        )
    total[: engine.graphs.statistics] = 0  # for running statistics, a step gives no slope
    return total * np.float32(batch / len(inputs))
