"""Export a network's forward and backward passes as plain ONNX graphs."""

import logging
import warnings
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import onnx
import torch
from torch import Tensor, nn
from torch._decomp import core_aten_decompositions
from torch.fx.experimental.proxy_tensor import make_fx

from coordinator.networks.network import Network
from protocol.model import Graphs

BATCH = 64
_OPSET = 18  # onnxruntime on JetPack 6 reads it


class _Function(nn.Module):
    """Hides a network's own parameters from the exporter: weights are an input."""

    def __init__(self, function: Callable[..., tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.function = function

    def forward(self, weights: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self.function(weights, inputs)


@cache
def export(name: str, inputs: int, classes: int) -> Graphs:
    network = Network(name, inputs, classes, torch.device("cpu"))
    weights, rows = torch.zeros(network.size), torch.zeros(BATCH, inputs)
    step_inputs = (weights, rows, torch.zeros(BATCH, classes), torch.zeros(BATCH, classes))

    def step(*arguments: Tensor) -> tuple[Tensor, Tensor]:
        gradient, loss = torch.func.grad_and_value(network.loss)(*arguments)
        return gradient, loss

    return Graphs(
        predict=_to_onnx(
            _Function(network.forward).eval(),
            (weights, rows),
            ["weights", "inputs"],
            ["logits", "features"],
            dynamic_shapes=(None, {0: torch.export.Dim("rows")}),
        ),
        step=_to_onnx(
            make_fx(step, decomposition_table=_decompositions())(*step_inputs).eval(),
            step_inputs,
            ["weights", "inputs", "targets", "offsets"],
            ["gradient", "loss"],
        ),
        parameters=network.size,
        batch=BATCH,
        features=network.module.head.in_features,
    )


def _decompositions() -> dict[Any, Callable[..., Any]]:
    def relu_backward(gradient: Tensor, output: Tensor, threshold: float) -> Tensor:
        # The stock form is a Where, which onnxruntime does not vectorise.
        return gradient * (output > threshold).to(gradient.dtype)

    return {**core_aten_decompositions(), torch.ops.aten.threshold_backward.default: relu_backward}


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
