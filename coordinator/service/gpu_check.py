"""Run each kind of work that can use a GPU there and on the CPU, with the same random input."""

import math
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
from protocol.model.manifest import Graphs

TOLERANCE = 0.01  # of the result's length; Adam magnifies rounding, so equality is too much to ask
_FLOW, _IMAGE = (48,), (3, 32, 32)
_CLASSES, _ROWS, _SHADOW_STEPS = 10, 256, 3

Stage = Callable[[], torch.Tensor]


class Comparison(Struct, frozen=True):
    stage: str
    cpu_seconds: float
    device_seconds: float
    error: float
    agrees: bool


def compare(model: str, device: torch.device, shape: tuple[int, ...] = ()) -> list[Comparison]:
    shape = shape or (_IMAGE if model == "cnn" else _FLOW)
    on_cpu, on_device = (
        engine_stages(each) | {name: _fetched(stage) for name, stage in arfu_stages(each).items()}
        for each in (Network(model, shape, _CLASSES, d) for d in (torch.device("cpu"), device))
    )
    comparisons = []
    for name in on_cpu:
        (expected, cpu_seconds), (found, seconds) = _timed(on_cpu[name]), _timed(on_device[name])
        error = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        comparisons.append(Comparison(name, cpu_seconds, seconds, error, error <= TOLERANCE))
    return comparisons


def engine_stages(network: Network) -> dict[str, Callable[[], Floats]]:
    """The gradient serves the base, the seed rows' part in each round, and a removal's anchor."""
    random = np.random.default_rng(0)
    sizes = Graphs(b"", b"", parameters=network.size, features=0, batch=BATCH)
    engine, weights = TorchEngine(network, sizes), network.initial_weights(0)
    inputs = random.uniform(-1, 1, (_ROWS, math.prod(network.row_shape))).astype(np.float32)
    right, wrong = (one_hot(random.integers(_CLASSES, size=_ROWS), _CLASSES) for _ in range(2))
    return {
        "prediction": lambda: engine.predict(weights, inputs)[0],
        "gradient": partial(engine.gradient, weights, inputs, right, np.zeros_like(right)),
        "blame": partial(lead_gradient, engine, weights, inputs, wrong - right),
    }


def arfu_stages(network: Network) -> dict[str, Stage]:
    random = np.random.default_rng(0)
    anatomy = Anatomy.of(network)
    if anatomy is None:
        return {}  # arfu needs attention heads
    weights, inputs, labels, heads, outlets, trials, draws = network.tensors(
        network.initial_weights(0),
        random.uniform(-1, 1, (_ROWS, math.prod(network.row_shape))).astype(np.float32),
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
