"""Run a network's graphs, or add up a forest's votes. Only this module imports onnxruntime."""

import importlib
import os
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from protocol.arrays import Floats
from protocol.model.manifest import Graphs, Predictor

_ROWS_AT_ONCE = 64  # bounds the memory of activations


class Forward(Protocol):
    def predict(self, weights: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        """Logits and head features."""


class Engine(Forward, Protocol):
    """A network as two functions of its flat weights."""

    graphs: Graphs

    def gradient(self, weights: Floats, inputs: Floats, targets: Floats, offsets: Floats) -> Floats:
        """Of one batch's mean cross-entropy between `targets` and softmax(logits + offsets)."""


class Runtime:
    """The engine that needs only onnxruntime."""

    def __init__(self, graphs: Graphs, threads: int = 1) -> None:
        self.graphs, self._threads = graphs, threads

    def predict(self, weights: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        if not len(inputs):
            blank = self.predict(weights, np.zeros((1, inputs.shape[1]), np.float32))
            return blank[0][:0], blank[1][:0]
        size = self.graphs.portion or _ROWS_AT_ONCE
        parts = [
            self._predict.run(None, {"weights": weights, "inputs": inputs[start : start + size]})
            for start in range(0, len(inputs), size)
        ]
        logits, features = zip(*parts, strict=True)
        return np.concatenate(logits), np.concatenate(features)

    def logits(self, weights: Floats, inputs: Floats) -> Floats:
        if len(inputs) != 1:
            return self.predict(weights, inputs)[0]
        logits: Floats = self._predict.run(["logits"], {"weights": weights, "inputs": inputs})[0]
        return logits

    def gradient(self, weights: Floats, inputs: Floats, targets: Floats, offsets: Floats) -> Floats:
        def of(rows: slice, share: float) -> Floats:
            feed = {
                "inputs": inputs[rows],
                "targets": targets[rows] * share,
                "offsets": offsets[rows],
            }
            gradient: Floats = self._step.run(["gradient"], {"weights": weights, **feed})[0]
            return gradient

        size = self.graphs.portion or len(inputs)
        total = of(slice(size), size / len(inputs))
        for start in range(size, len(inputs), size):
            total += of(slice(start, start + size), size / len(inputs))
        return total

    @cached_property
    def _predict(self) -> Any:
        return _session(self.graphs.onnx()[0], self._threads)

    @cached_property
    def _step(self) -> Any:
        return _session(self.graphs.onnx()[1], self._threads)


class Votes:
    """A forest's logits: the sum of the weights of a row's leaves."""

    def __init__(self, classes: int) -> None:
        self._classes = classes

    def predict(self, weights: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        return self.logits(weights, inputs), inputs

    def logits(self, weights: Floats, inputs: Floats) -> Floats:
        """Added tree by tree either way, so that an answer does not depend on its batch."""
        table, leaves = weights.reshape(-1, self._classes), inputs.T.astype(np.int64, "C")
        if len(inputs) == 1:
            return np.asarray(table[leaves].cumsum(axis=0)[-1])
        logits = np.zeros((len(inputs), self._classes), np.float32)
        for of_tree in leaves:
            logits += table.take(of_tree, axis=0)
        return logits


_shared = lru_cache(maxsize=2)(Runtime)


def runtime_for(graphs: Graphs, threads: int = 1) -> Runtime:
    """Sessions hold no weights, so every model with the same graphs shares them."""
    return _shared(graphs, threads)


def close_runtimes() -> None:
    _shared.cache_clear()


def runtime_of(model: Predictor, threads: int = 1) -> Runtime | Votes:
    if model.encoder.forest:
        return Votes(len(model.classes.names))
    return runtime_for(model.graphs, threads)


def providers() -> list[tuple[str, dict[str, int]]]:
    """The GPU comes first where onnxruntime was built for one, as on a Jetson."""
    # TF32 would round more than a receipt's repeated canary test allows.
    wanted = [("CUDAExecutionProvider", {"use_tf32": 0}), ("CPUExecutionProvider", {})]
    return [pair for pair in wanted if pair[0] in _onnxruntime().get_available_providers()]


def _session(graph: bytes, threads: int) -> Any:
    options = (onnxruntime := _onnxruntime()).SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    # Both would hold memory between runs, and neither makes these graphs faster.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    return onnxruntime.InferenceSession(graph, options, providers=providers())


def _onnxruntime() -> ModuleType:
    """Only once a network needs it, since it takes a fifth of a gateway's memory."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or it reports usage to its makers
    return importlib.import_module("onnxruntime")
