"""What a baseline works with: an open fleet whose model it never replaces."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from benchmarks.simulator import Simulator
from coordinator.models.neural.base import network_of
from coordinator.models.neural.network import Network
from coordinator.store.ledger import HOUSE, Draft, to_fixed
from coordinator.training import aggregation
from coordinator.training.environment import Environment, Supposition
from coordinator.training.fedavg import train_round
from coordinator.training.learning_rates import LocalTraining
from coordinator.unlearning.repair import recovery_schedule
from edge_sdk.common.learning import training
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, Ints, one_hot, softmax
from protocol.model.tensors import Tensor
from protocol.wire.steps import Train

Lengths = dict[str, list[list[float]]]  # of each device's update, by round and layer


@dataclass
class Lab:
    """Ordinary rounds are the product's. Other steps run on the devices' rows directly, and
    `exchange` counts what they would have to send.
    """

    fleet: Simulator
    leaver: str
    lengths: Lengths
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    _exchanged: int = 0

    @property
    def env(self) -> Environment:
        return self.fleet.service.env

    @property
    def network(self) -> Network:
        return network_of(self.env)

    @property
    def weights(self) -> Floats:
        return self.fleet.model.weights.copy()

    @property
    def bytes(self) -> int:
        return self.fleet.broker.bytes_carried + self._exchanged

    @cached_property
    def rows(self) -> dict[str, Examples]:
        encoder = self.fleet.model.encoder
        held = {name: each.rows.examples(encoder) for name, each in self.fleet.devices.items()}
        return {HOUSE: self.env.seed_rows(encoder)} | {n: r for n, r in held.items() if len(r)}

    @cached_property
    def validation(self) -> Examples:
        return self.env.validation_rows(self.fleet.model.encoder)

    @cached_property
    def layers(self) -> dict[str, Ints]:
        """Each parameter's places in the flat vector, in its own shape."""
        places = self.network.named(torch.arange(self.network.size))
        return {name: place.numpy() for name, place in places.items()}

    def shares(self, *, with_leaver: bool = False) -> dict[str, float]:
        names = [name for name in self.rows if with_leaver or name != self.leaver]
        sizes = (self.rows[name].copies.sum() for name in names)
        return dict(zip(names, aggregation.shares(sizes), strict=True))

    def exchange(self, name: str, values: Floats) -> None:
        """As many values travel to the device and back, as int8 and without an envelope."""
        self._exchanged += 2 * len(Tensor.encode(values, "int8").data) * (name != HOUSE)

    def chances(self, weights: Floats, inputs: Floats) -> Floats:
        return softmax(self.env.engine.predict(weights, inputs)[0])

    def batch(self, rows: Examples) -> tuple[Floats, Floats]:
        drawn = rows[rows.draw(self.random, self.env.engine.graphs.batch)]
        return drawn.inputs, one_hot(drawn.labels, self.env.classes)

    def gradient(self, weights: Floats, inputs: Floats, targets: Floats) -> Floats:
        return self.env.engine.gradient(weights, inputs, targets, np.zeros_like(targets))

    def mean_gradient(self, weights: Floats, rows: Examples, batches: int = 8) -> Floats:
        found = [self.gradient(weights, *self.batch(rows)) for _ in range(batches)]
        return np.asarray(np.mean(found, axis=0))

    def update(self, name: str, weights: Floats, local: LocalTraining) -> Floats:
        """What one party's local training would add."""
        counts = np.sum([self.rows[n].counts(self.env.classes) for n in self.shares()], axis=0)
        sent, tilt = Tensor.encode(weights, "int8"), self.env.recipe.tilt
        self.exchange(name, weights)
        step = Train(sent, local.steps, local.learning_rate, counts.tolist(), tilt=tilt)
        return training.train(self.env.engine, self.rows[name], step, self.random)

    def train(self, weights: Floats, schedule: list[LocalTraining]) -> Floats:
        draft = Draft(to_fixed(weights), self.fleet.model.encoder, set())
        for local in schedule:
            train_round(self.env, draft, local, benched=[self.leaver])
        return draft.weights

    def recover(self, weights: Floats, haste: float = 1.0) -> Floats:
        """The same rounds as follow our own methods."""
        draft = Draft(
            to_fixed(weights), self.fleet.model.encoder, set(), drift=self.env.ledger.drift
        )
        with self.env.supposing(Supposition([self.leaver])):
            schedule = recovery_schedule(self.env, draft)
        return self.train(
            weights, [replace(r, learning_rate=haste * r.learning_rate) for r in schedule]
        )
