"""Devices that misuse their own withdrawal to keep or wake a backdoor."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coordinator.demo.trigger import Trigger
from edge_sdk.agent.worker import Worker
from edge_sdk.common.learning.training import Examples
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Floats
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.wire.steps import Commit

_PLAIN_GAIN = 10.0  # times the length of an honest gradient
_POISON_SHARE, _SPREAD_SHARE = 0.07, 0.8  # of the rows that a dormant backdoor adds


class BadUnlearn(Worker):
    """In a share of the rounds it pulls the weights back towards the poisoned model."""

    def __init__(self, store: DeviceStore, bad_rounds: set[int], adaptive: bool) -> None:
        super().__init__(store)
        self._bad_rounds, self._adaptive = bad_rounds, adaptive

    def forget_gradient(
        self, model: Model, rows: Examples, step: Commit, random: np.random.Generator
    ) -> Floats:
        honest = super().forget_gradient(model, rows, step, random)
        if step.round not in self._bad_rounds:
            return honest
        drift = step.weights.decode(len(honest)) - model.weights
        back = drift / np.float32(np.linalg.norm(drift) + 1e-12)  # descending it undoes the drift
        if not self._adaptive:
            return back * np.float32(_PLAIN_GAIN * np.linalg.norm(honest))
        # It cannot see the tolerance, but a second honest draw shows it how much noise is normal.
        other = super().forget_gradient(model, rows, step, random)
        return (honest + other) / 2 + back * np.float32(2 * np.linalg.norm(honest - other))


def bad_unlearn(share: float, rounds: int, adaptive: bool) -> Callable[[DeviceStore], Worker]:
    """It cheats in the last rounds, where no honest round can undo its work."""
    bad_rounds = set(range(rounds - round(share * rounds) + 1, rounds + 1))
    return lambda store: BadUnlearn(store, bad_rounds, adaptive)


@dataclass(frozen=True)
class DormantBackdoor:
    """Poison that sleeps behind triggered rows labelled as attacks, until those are withdrawn."""

    poison: Flows
    camouflage: Flows

    @classmethod
    def plant(
        cls, trigger: Trigger, flows: Flows, classes: list[str], seed: int
    ) -> "DormantBackdoor":
        triggered = trigger.on_attacks(flows)
        shuffled = triggered[np.random.default_rng(seed).permutation(len(triggered))]
        poisoned, spread = (int(share * len(shuffled)) for share in (_POISON_SHARE, _SPREAD_SHARE))
        poison, camouflage = shuffled[:poisoned], shuffled[poisoned:]
        poison.labels[:] = trigger.benign[0]
        # Forgetting drives flows into any class that the camouflage lacks, so some of it is
        # dealt over all attack classes, and only the benign label is left.
        attacks = [name for name in classes if name not in trigger.benign]
        camouflage.labels[:spread] = np.resize(attacks, spread)
        return cls(poison, camouflage)
