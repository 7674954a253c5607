"""Run each kind of work that can use a GPU there and on the CPU, with the same random input."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from msgspec import Struct

from coordinator.models.neural.blame import lead_gradient
from coordinator.models.neural.export import BATCH
from coordinator.models.neural.network import Network, TorchEngine, to_numpy
from coordinator.unlearning.arfu import kernels
from coordinator.unlearning.arfu.anatomy import Anatomy
from coordinator.unlearning.arfu.profiles import CALIBRATED
from protocol.arrays import Floats, one_hot
from protocol.errors import InvalidInput
from protocol.model.manifest import Graphs

TOLERANCE = 0.01  # of the result's length; Adam magnifies rounding, so equality is too much to ask
_INPUTS, _CLASSES, _ROWS, _SHADOW_STEPS = 48, 10, 256, 3

Stage = Callable[[], torch.Tensor]


class Comparison(Struct, frozen=True):
    stage: str
    cpu_seconds: float
    device_seconds: float
    error: float
    agrees: bool


def compare(model: str, device: torch.device) -> list[Comparison]:
    on_cpu, on_device = (
        engine_stages(model, each) | {n: _fetched(s) for n, s in arfu_stages(model, each).items()}
        for each in (torch.device("cpu"), device)
    )
    comparisons = []
    for name in on_cpu:
        (expected, cpu_seconds), (found, seconds) = _timed(on_cpu[name]), _timed(on_device[name])
        error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        comparisons.append(Comparison(name, cpu_seconds, seconds, error, error <= TOLERANCE))
    return comparisons


def engine_stages(model: str, device: torch.device) -> dict[str, Callable[[], Floats]]:
    """The gradient serves the base, the seed rows' part in each round, and a removal's anchor."""
    network, random = Network(model, (_INPUTS,), _CLASSES, device), np.random.default_rng(0)
    sizes = Graphs(b"", b"", parameters=network.size, features=0, batch=BATCH)
    engine, weights = TorchEngine(network, sizes), network.initial_weights(0)
    inputs = random.uniform(-1, 1, (_ROWS, _INPUTS)).astype(np.float32)
    right, wrong = (one_hot(random.integers(_CLASSES, size=_ROWS), _CLASSES) for _ in range(2))
    return {
        "prediction": lambda: engine.predict(weights, inputs)[0],
        "gradient": partial(engine.gradient, weights, inputs, right, np.zeros_like(right)),
        "blame": partial(lead_gradient, engine, weights, inputs, wrong - right),
    }


def arfu_stages(model: str, device: torch.device) -> dict[str, Stage]:
    network, random = Network(model, (_INPUTS,), _CLASSES, device), np.random.default_rng(0)
    anatomy = Anatomy.of(network)
    if anatomy is None:
        raise InvalidInput(f"{model} has no attention heads, so arfu does not run on it")
    weights, inputs, labels, heads, outlets, trials, draws = network.tensors(
        network.initial_weights(0),
        random.uniform(-1, 1, (_ROWS, _INPUTS)).astype(np.float32),
        random.integers(_CLASSES, size=_ROWS),
        anatomy.heads,
        anatomy.outlets,
        random.integers(_ROWS, size=(CALIBRATED.reference_trials, BATCH)),
        random.integers(_ROWS, size=(_SHADOW_STEPS, CALIBRATED.shadows, BATCH)),
    )

    def attribution() -> torch.Tensor:
        parts = kernels.sensitivities(network, weights, inputs, labels, heads)
        return torch.cat([part.flatten() for part in parts])

    def shadows() -> torch.Tensor:
        trained = kernels.train_shadows(network, weights, inputs, labels, draws, lambda _: None)
        return trained - weights

    return {
        "attribution": attribution,
        "probing": partial(kernels.ablated_logits, network, weights, outlets, inputs),
        "reference trials": partial(
            kernels.forget_gradients, network, True, weights, inputs[trials], labels[trials]
        ),
        "shadow models": shadows,
    }


def _fetched(stage: Stage) -> Callable[[], Floats]:
    """Copying the result back waits for the device."""
    return lambda: to_numpy(stage())


def _timed(stage: Callable[[], Floats]) -> tuple[Floats, float]:
    stage()  # warms up
    started = time.perf_counter()
    return stage(), time.perf_counter() - started
