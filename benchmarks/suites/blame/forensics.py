"""Our own implementation of the scores of FLForensics (Jia et al., arXiv:2407.07221).

It keeps each round's weights and updates, which Rescind does not. A device's influence is the sum
of its unit-length updates' effects on the wrong answer's loss. The paper clusters that beside the
influence on a random input; to rank, we take their difference.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.simulator import Simulator
from coordinator.models.family import Mistakes
from coordinator.store.ledger import HOUSE, Draft
from edge_sdk.common.learning.runtime import runtime_for
from protocol.arrays import Floats, one_hot


class Checkpoints:
    def __init__(self, fleet: Simulator) -> None:
        self._rounds: list[tuple[Floats, dict[str, Floats]]] = []
        ledger = fleet.service.env.ledger
        book_all: Any = ledger.book_all

        def record(draft: Draft, deltas: Iterable[tuple[str, Floats]]) -> None:
            self._rounds.append((draft.weights, kept := dict(deltas)))
            book_all(draft, kept.items())

        ledger.book_all = record  # type: ignore[method-assign]

    def first(self, mistakes: Mistakes, random: np.random.Generator) -> str:
        """The pseudonym with the highest score."""
        model, scores = mistakes.model, defaultdict[str, float](float)
        engine, rows = (
            runtime_for(model.graphs),
            np.arange(model.graphs.batch) % len(mistakes.given),
        )
        inputs = model.encoder.encode(mistakes.flows)[rows]
        noise = random.uniform(-1, 1, inputs.shape).astype(np.float32)
        targets = one_hot(mistakes.given[rows], len(model.classes.names))
        for weights, updates in self._rounds:
            target, other = (
                engine.gradient(weights, x, targets, 0 * targets) for x in (inputs, noise)
            )
            for owner, update in updates.items():
                scores[owner] -= float((target - other) @ update / (np.linalg.norm(update) or 1))
        return max(scores.keys() - {HOUSE}, key=scores.__getitem__)
