"""Choose where the coordinator's own gradient steps run."""

from collections.abc import Callable

import torch

from coordinator.networks.network import Network, to_numpy
from edge_sdk.runtime import Engine, runtime_for
from protocol.arrays import Floats
from protocol.model import Graphs

_ROWS_AT_ONCE = 4096


class TorchEngine:
    def __init__(self, network: Network, graphs: Graphs) -> None:
        self.graphs, self._network = graphs, network

    @torch.no_grad()
    def predict(self, weights: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        flat = self._network.tensor(weights)
        batches = torch.split(self._network.tensor(inputs), _ROWS_AT_ONCE)
        logits, features = zip(
            *(self._network.forward(flat, rows) for rows in batches), strict=True
        )
        return to_numpy(torch.cat(logits)), to_numpy(torch.cat(features))

    def gradient(self, weights: Floats, inputs: Floats, targets: Floats, offsets: Floats) -> Floats:
        arguments = self._network.tensors(weights, inputs, targets, offsets)
        return to_numpy(torch.func.grad(self._network.loss)(*arguments))


def engine_for(graphs: Graphs, device: torch.device, network: Callable[[], Network]) -> Engine:
    """On a CPU the devices' runtime is about twice as fast as torch."""
    return runtime_for(graphs) if device.type == "cpu" else TorchEngine(network(), graphs)
