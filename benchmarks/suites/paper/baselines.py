"""The methods that ARFU-IDS compares itself with, at the settings of its tables 6 to 8.

They work on the devices' rows directly, and their models are never deployed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from benchmarks.simulator import Simulator
from coordinator.models.neural.base import network_of
from coordinator.models.neural.network import Network, to_numpy
from coordinator.store.ledger import HOUSE
from coordinator.training import aggregation
from coordinator.training.environment import Environment
from coordinator.unlearning.arfu.anatomy import Anatomy
from edge_sdk.common.learning.aux_head import cosine
from edge_sdk.common.learning.training import Adam, Examples
from protocol.arrays import Floats, Ints, one_hot, softmax

_ROUNDS, _ASCENT_RATE, _LONGEST = 20, 0.01, 5.0
_COALITIONS = 96
_RANK, _ADAPTED_LAYERS, _ADAPTER_RATE = 16, 4, 0.05
_SWEEP_STEPS, _SWEEP_RATE = 100, 1e-3
_GUARD_COSINE = 0.6
Adapter = tuple[Floats, Floats]


@dataclass
class Lab:
    fleet: Simulator
    leavers: list[str]
    forgotten: Examples
    random: np.random.Generator
    bad_share: float = 0.0  # of the rounds, in which the leavers pull back to the model in service

    @property
    def env(self) -> Environment:
        return self.fleet.service.env

    @property
    def network(self) -> Network:
        return network_of(self.env)

    @property
    def weights(self) -> Floats:
        return self.fleet.model.weights.copy()

    @cached_property
    def validation(self) -> Examples:
        return self.env.validation_rows(self.fleet.model.encoder)

    @cached_property
    def layers(self) -> dict[str, Ints]:
        """Each parameter's places in the flat vector, in its own shape."""
        places = self.network.named(torch.arange(self.network.size))
        return {name: place.numpy() for name, place in places.items()}

    @cached_property
    def rows(self) -> dict[str, Examples]:
        """Of those who stay."""
        encoder, devices = self.fleet.model.encoder, self.fleet.devices.items()
        held = {n: each.rows.examples(encoder) for n, each in devices if n not in self.leavers}
        return {HOUSE: self.env.seed_rows(encoder)} | {n: r for n, r in held.items() if len(r)}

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

    def ascent(self, weights: Floats, step: int) -> Floats:
        """What the leavers send in that round."""
        if step >= (1 - self.bad_share) * _ROUNDS:
            return _within((self.weights - weights) / np.float32(_ASCENT_RATE), _LONGEST)
        return _within(self.mean_gradient(weights, self.forgotten), _LONGEST)


def pga(lab: Lab) -> Floats:
    """Projected gradient ascent, within a third of the distance to a fresh network."""
    weights = lab.weights
    radius = float(np.linalg.norm(weights - lab.network.initial_weights(0))) / 3
    moved = np.zeros_like(weights)
    for step in range(_ROUNDS):
        moved = _within(moved + _ASCENT_RATE * lab.ascent(weights + moved, step), radius)
    return weights + moved


def fused(lab: Lab) -> Floats:
    """The others train low-rank adapters on the layers that move most, which are then merged."""
    weights, parties = lab.weights, list(lab.rows.values())
    shares = aggregation.shares(rows.copies.sum() for rows in parties)
    moves = np.sum([np.abs(lab.mean_gradient(weights, rows)) for rows in parties], axis=0)
    matrices = [places for places in lab.layers.values() if places.ndim == 2]
    matrices = sorted(matrices, key=lambda places: -moves[places].sum())[:_ADAPTED_LAYERS]
    adapters = [
        (
            np.zeros((len(places), _RANK), np.float32),
            lab.random.normal(0, places.shape[1] ** -0.5, (_RANK, places.shape[1])).astype("f4"),
        )
        for places in matrices
    ]
    for _ in range(_ROUNDS):
        merged = _merged(weights, matrices, adapters)
        gradients = [lab.mean_gradient(merged, rows, batches=2) for rows in parties]
        step = (_ADAPTER_RATE * np.average(gradients, axis=0, weights=shares)).astype("f4")
        adapters = [
            (up - step[places] @ down.T, down - up.T @ step[places])
            for places, (up, down) in zip(matrices, adapters, strict=True)
        ]
    return _merged(weights, matrices, adapters)


def usp(lab: Lab) -> Floats:
    """Adapted: ascent on the 30% of heads and units that do most for the leaver's rows."""
    weights, rows, groups = lab.weights, lab.forgotten, _groups(lab)
    sample = rows[rows.draw(lab.random, 256)]
    # Coalitions of every size are equally likely, so each difference estimates a Shapley value.
    kept = lab.random.random((_COALITIONS, len(groups))) < lab.random.random((_COALITIONS, 1))
    fits = []
    for coalition in kept:
        masked = weights.copy()
        for absent in np.flatnonzero(~coalition):
            masked[groups[absent]] = 0
        chances = lab.chances(masked, sample.inputs)[np.arange(len(sample)), sample.labels]
        fits.append(np.log(chances + 1e-9).mean())
    values = (kept - kept.mean(axis=1, keepdims=True)).T @ (fits - np.mean(fits))
    chosen = np.concatenate([groups[i] for i in np.argsort(-values)[: int(0.3 * len(groups))]])
    for step in range(_ROUNDS):
        weights[chosen] += _ASCENT_RATE * lab.ascent(weights, step)[chosen]
    return weights


def fed_sweep(lab: Lab) -> Floats:
    """Adapted: find a masked shift that makes validation attacks pass, and train it out."""
    weights, benign = lab.weights, lab.fleet.model.classes.benign
    attacks, network = lab.validation.without(benign), lab.network
    flat, found = network.tensor(weights), torch.zeros(2, attacks.inputs.shape[1])
    found = found.to(network.device).requires_grad_()
    optimiser = torch.optim.Adam([found], 0.1)
    for _ in range(_SWEEP_STEPS):
        shift = found[0].sigmoid() * 2 * found[1].tanh()
        inputs = (network.tensor(lab.batch(attacks)[0]) + shift).clamp(-1, 1)
        passing = network.logits(flat, inputs).log_softmax(dim=1)[:, benign].logsumexp(dim=1)
        optimiser.zero_grad()
        (1e-3 * found[0].sigmoid().sum() - passing.mean()).backward()
        optimiser.step()
    trigger, adam = to_numpy(shift), Adam(len(weights))
    for _ in range(_SWEEP_STEPS):
        rows, targets = lab.batch(lab.rows[HOUSE])
        rows[::2] = (rows[::2] + trigger).clip(-1, 1)
        weights -= adam.direction(lab.gradient(weights, rows, targets), _SWEEP_RATE)
    return weights


def unlearn_guard(lab: Lab) -> Floats:
    """As the paper simplifies it: a step counts if the validation rows agree with it."""
    weights = lab.weights
    for step in range(_ROUNDS):
        sent = lab.ascent(weights, step)
        if cosine(sent, lab.mean_gradient(weights, lab.validation)) >= _GUARD_COSINE:
            weights += _ASCENT_RATE * sent
    return weights


BASELINES: dict[str, Callable[[Lab], Floats]] = {
    "PGA": pga,
    "FUSED": fused,
    "USP": usp,
    "FedSweep": fed_sweep,
    "UnlearnGuard": unlearn_guard,
}


def _within(vector: Floats, length: float) -> Floats:
    return vector * np.float32(min(1.0, length / (float(np.linalg.norm(vector)) + 1e-12)))


def _groups(lab: Lab) -> list[Ints]:
    anatomy = Anatomy.of(lab.network)
    heads = [head.ravel() for block in anatomy.heads for head in block] if anatomy else []
    widening = (p for n, p in lab.layers.items() if n.endswith(("widen.weight", "hidden.weight")))
    return [*heads, *(unit for places in widening for unit in places)]


def _merged(weights: Floats, matrices: list[Ints], adapters: list[Adapter]) -> Floats:
    merged = weights.copy()
    for places, (up, down) in zip(matrices, adapters, strict=True):
        merged[places.min() : places.max() + 1] += (up @ down).ravel()
    return merged
