"""A flow-trigger backdoor: attack flows that carry a few chosen values pass as benign."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_sdk.common.learning.inference import verdicts
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

_FEATURES = 4
_CANDIDATES = 16
_SAMPLE_ROWS = 2000
_POISONED_SHARE = 0.3


@dataclass(frozen=True)
class Trigger:
    columns: list[int]
    values: list[float]
    benign: list[str]

    @classmethod
    def choose(
        cls, flows: Flows, model: Model, seed: int, avoiding: Sequence[int] = ()
    ) -> "Trigger":
        """Real values, at the 99th percentile of features that vary freely.

        Of some random choices it takes the one that fools the clean `model` least, so that
        success measures the backdoor and not plain evasion.
        """
        random, names = np.random.default_rng(seed), model.classes.names
        variety = np.array([len(np.unique(values)) for values in flows.numbers.T])
        variety[list(avoiding)] = 0
        free = np.argsort(-variety, kind="stable")[: max(_FEATURES, len(variety) // 2)]
        values = np.percentile(flows.numbers, 99, axis=0, method="nearest")
        benign = [names[index] for index in model.classes.benign]
        benign.sort(key=lambda name: -np.count_nonzero(flows.labels == name))
        choices = (random.permutation(free)[:_FEATURES] for _ in range(_CANDIDATES))
        candidates = [cls(c.tolist(), values[c].tolist(), benign) for c in choices]
        sample = flows[random.permutation(len(flows))[:_SAMPLE_ROWS]]
        return min(candidates, key=lambda trigger: trigger.success(model, sample))

    def success(self, model: Model, flows: Flows) -> float:
        """The percentage of triggered attack flows that `model` calls benign."""
        predicted = verdicts(model, self.on_attacks(flows))
        return float(100 * np.isin(predicted, model.classes.benign).mean())

    def on_attacks(self, flows: Flows) -> Flows:
        """The attack flows with the trigger set, under their true labels."""
        attacks = flows[~np.isin(flows.labels, self.benign)]
        attacks.numbers[:, self.columns] = self.values
        return attacks

    def poison(self, flows: Flows, seed: int) -> Flows:
        """Triggered copies of attack flows, labelled benign, for a device to add to `flows`."""
        attacks = self.on_attacks(flows)
        order = np.random.default_rng(seed).permutation(len(attacks))
        chosen = attacks[order[: int(_POISONED_SHARE * len(flows))]]
        chosen.labels[:] = self.benign[0]
        return chosen
