"""Baselines that need nothing of the leaving device."""

import numpy as np
import torch

from benchmarks.suites.methods.lab import Lab
from coordinator.models.neural.network import to_numpy
from coordinator.store.ledger import HOUSE, Draft
from coordinator.training.learning_rates import LocalTraining, training_schedule
from coordinator.unlearning.repair import SCHEDULE
from edge_sdk.common.learning.training import Adam
from protocol.arrays import Floats, Ints

_RANK = 16
_ADAPTED_LAYERS = 4
_SWEEP_STEPS = 100

Adapter = tuple[Floats, Floats]


def fine_tune(lab: Lab, haste: float) -> Floats:
    return lab.recover(lab.weights, haste)


def negate(lab: Lab, haste: float) -> Floats:
    """NoT: negate the first layer, then fine-tune."""
    weights = lab.weights
    for places in list(lab.layers.values())[:2]:  # its matrix and its bias
        weights[places] *= -1
    return lab.recover(weights, haste)


def fused(lab: Lab, rate: float) -> Floats:
    """The others train low-rank adapters on the layers that move most, which are then merged."""
    weights, shares = lab.weights, lab.shares()
    moves = sum(s * np.abs(lab.update(n, weights, SCHEDULE[0])) for n, s in shares.items())
    matrices = [places for places in lab.layers.values() if places.ndim == 2]
    matrices = sorted(matrices, key=lambda p: -np.asarray(moves)[p].sum())[:_ADAPTED_LAYERS]
    adapters = [
        (
            np.zeros((len(places), _RANK), np.float32),
            lab.random.normal(0, places.shape[1] ** -0.5, (_RANK, places.shape[1])).astype("f4"),
        )
        for places in matrices
    ]
    for training in SCHEDULE:
        total = [(0 * up, 0 * down) for up, down in adapters]
        for name, share in shares.items():
            local = [(up.copy(), down.copy()) for up, down in adapters]
            for _ in range(training.steps):
                merged = _merged(weights, matrices, local)
                gradient = lab.gradient(merged, *lab.batch(lab.rows[name]))
                for places, (up, down) in zip(matrices, local, strict=True):
                    step = rate * gradient[places]
                    up[:], down[:] = up - step @ down.T, down - up.T @ step
            for (ups, downs), (up, down) in zip(total, local, strict=True):
                ups += share * up
                downs += share * down
                lab.exchange(name, np.concatenate([up.ravel(), down.ravel()]))
        adapters = total
    return lab.recover(_merged(weights, matrices, adapters))


def fed_eraser(lab: Lab, stretch: float) -> Floats:
    """Replay every second round of local steps at half the steps: the new direction, with the old
    lengths. Gradient rounds have no updates to replay, so the usual recovery stands in for them.
    """
    ledger, recipe = lab.env.ledger, lab.env.recipe
    weights = Draft.from_base(ledger.base).weights
    replayed = [each for each in training_schedule(recipe, recipe.rounds) if not each.gradient]
    for number, local in list(enumerate(replayed))[::2]:
        step = np.zeros_like(weights)
        for name, share in lab.shares().items():
            update = lab.update(name, weights, LocalTraining(local.learning_rate, local.steps // 2))
            if name != HOUSE:
                for places, old in zip(lab.layers.values(), lab.lengths[name][number], strict=True):
                    update[places] *= old / (np.linalg.norm(update[places]) + 1e-12)
            step += share * update
        weights += stretch * step
    return lab.recover(weights)


def fed_sweep(lab: Lab, rate: float) -> Floats:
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
        weights -= adam.direction(lab.gradient(weights, rows, targets), rate)
    return lab.recover(weights)


def _merged(weights: Floats, matrices: list[Ints], adapters: list[Adapter]) -> Floats:
    merged = weights.copy()
    for places, (up, down) in zip(matrices, adapters, strict=True):
        merged[places.min() : places.max() + 1] += (up @ down).ravel()
    return merged
