"""Export a network's forward and backward passes as plain ONNX graphs."""

import logging
import math
import re
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from coordinator.models.neural.backward import decompositions
from coordinator.models.neural.network import Network, to_numpy
from edge_sdk.common.learning.runtime import runtime_for
from protocol.errors import InvalidInput
from protocol.model.manifest import Graphs

BATCH = 64
_PORTIONS = {"paper": 4}  # rows whose activations fit a cache, and a small board
_OPSET = 18  # onnxruntime on JetPack 6 reads it
_OPERATOR = re.compile(r"\b(aten|prims)[.:]+\w+")


class _Function(nn.Module):
    """Hides a network's own parameters from the exporter: weights are an input."""

    def __init__(self, function: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, weights: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.function(weights, inputs)


def export(network: Network) -> Graphs:
    """Refuses a network that the devices' runtime could not run, or would run differently."""
    try:
        # Or recurrent layers would be traced as one fused operator.
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            return _export(network.name, network.row_shape, network.classes)
    except Exception as error:  # torch and onnxruntime have no common base for theirs
        raise InvalidInput(
            f"the model {network.name} cannot be exported: {_cause(error)}"
        ) from error


@cache
def _export(name: str, row_shape: tuple[int, ...], classes: int) -> Graphs:
    network = Network(name, row_shape, classes, torch.device("cpu"))
    weights, random = network.tensor(network.initial_weights(0)), torch.Generator().manual_seed(0)
    portion = _PORTIONS.get(name, 0)
    rows = 2 * torch.rand(portion or BATCH, math.prod(row_shape), generator=random) - 1
    step_inputs = (weights, rows, torch.zeros(len(rows), classes), torch.zeros(len(rows), classes))

    def step(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        gradient, loss = torch.func.grad_and_value(network.loss)(*arguments)
        return gradient, loss

    graphs = Graphs(
        predict=_to_onnx(
            _Function(network.forward).eval(),
            (weights, rows),
            ["weights", "inputs"],
            ["logits", "features"],
            dynamic_shapes=(None, {0: torch.export.Dim("rows")}),
        ),
        step=_to_onnx(
            make_fx(step, decomposition_table=decompositions())(*step_inputs).eval(),
            step_inputs,
            ["weights", "inputs", "targets", "offsets"],
            ["gradient", "loss"],
        ),
        parameters=network.size,
        batch=BATCH,
        features=network.module.head.in_features,
        statistics=network.statistics,
        portion=portion,
    )
    runtime, arrays = runtime_for(graphs), [to_numpy(tensor) for tensor in step_inputs]
    runtime.gradient(*arrays)
    alone, _ = runtime.predict(arrays[0], arrays[1][:1])
    if not np.allclose(alone, to_numpy(network.logits(weights, rows))[:1], rtol=1e-3, atol=1e-3):
        raise InvalidInput("its answer for a row depends on chance, or on the other rows")
    return graphs


def _cause(error: BaseException) -> str:
    """The operator, where the deepest error names one; the outer ones are pages of advice."""
    while error.__cause__:
        error = error.__cause__
    if operator := _OPERATOR.search(str(error)):
        return f"the devices' runtime lacks its operator {operator[0]}; use another layer"
    return str(error).strip().partition("\n")[0]


def _to_onnx(
    module: nn.Module,
    example: tuple[Tensor, ...],
    input_names: Sequence[str],
    output_names: Sequence[str],
    dynamic_shapes: tuple[object, ...] | None = None,
) -> bytes:
    # The exporter warns about optional packages and about its own deprecations.
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module,
            example,
            input_names=input_names,
            output_names=output_names,
            dynamic_shapes=dynamic_shapes,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    if program is None:
        raise RuntimeError("the ONNX exporter returned no program")
    return zlib.compress(_stripped(program.model_proto).SerializeToString(), 9)


def _stripped(model: onnx.ModelProto) -> onnx.ModelProto:
    """Without metadata, which holds stack traces and so the paths of the exporting machine."""
    graph = model.graph
    del graph.value_info[:]
    items: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for item in items:
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    for node in graph.node:
        node.ClearField("name")
    return model
