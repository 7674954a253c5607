"""A torch module seen as a function of one flat weight vector, as ledger and wire see it."""

import logging
import math
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from coordinator.models.neural.classifier import STATISTICS, Classifier
from coordinator.models.neural.transformer import EDGE, PAPER, FlowTransformer
from edge_sdk.common.learning.runtime import Engine, runtime_for
from protocol.arrays import Floats
from protocol.errors import InvalidInput, Unavailable
from protocol.model.manifest import Graphs

TRANSFORMERS = {"edge": EDGE, "paper": PAPER}
_CNN = "coordinator.models.neural.cnn:cnn"
_FACTORIES = {"cnn": _CNN}
_MOVED = {"coordinator.networks.cnn:cnn": _CNN}  # under which release 0.1.0 stored the function
_ROWS_AT_ONCE = 4096


@cache
def compute_device(compute: str) -> torch.device:
    if compute == "cpu" or (compute == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise Unavailable("torch finds no CUDA device; install its CUDA build, or stay on the CPU")
    try:  # a card that is too old for this torch counts as available, until its first kernel
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        problem = f"this torch cannot use the GPU: {str(error).splitlines()[0]}"
        if compute == "cuda":
            raise Unavailable(f"{problem}; install a build for it, or stay on the CPU") from error
        logging.getLogger("rescind").warning("%s; the CPU is used", problem)
        return torch.device("cpu")
    # Convolutions would be rounded more than a receipt's repeated canary test allows.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda")


class Network:
    """The vector begins with the running statistics, if any, and ends with the head."""

    def __init__(
        self, name: str, row_shape: tuple[int, ...], classes: int, device: torch.device
    ) -> None:
        self.name, self.row_shape, self.classes, self.device = name, row_shape, classes, device
        self.module = build(name, row_shape, classes, seed=0).to(device)
        parameters = dict(self.module.named_parameters())
        running = [key for key in parameters if key.endswith(STATISTICS)]
        self.shapes = {key: parameters[key].shape for key in (*running, *parameters)}
        self.size = sum(shape.numel() for shape in self.shapes.values())
        self.statistics = sum(parameters[key].numel() for key in running)
        self._is_recurrent = any(isinstance(part, nn.RNNBase) for part in self.module.modules())
        self._frozen = [key for key, value in parameters.items() if not value.requires_grad]

    def initial_weights(self, seed: int) -> Floats:
        fresh = build(self.name, self.row_shape, self.classes, seed)
        return to_numpy(nn.utils.parameters_to_vector(map(fresh.get_parameter, self.shapes)))

    def tensor(self, array: NDArray[np.generic]) -> Tensor:
        return torch.tensor(array, device=self.device)

    def tensors(self, *arrays: NDArray[np.generic]) -> list[Tensor]:
        return [self.tensor(array) for array in arrays]

    def named(self, weights: Tensor) -> dict[str, Tensor]:
        """Views of the flat vector, by parameter name."""
        pieces = torch.split(weights, [shape.numel() for shape in self.shapes.values()])
        return {
            name: piece.view(shape)
            for (name, shape), piece in zip(self.shapes.items(), pieces, strict=True)
        }

    def forward(
        self, weights: Tensor, inputs: Tensor, *, training: bool = False
    ) -> tuple[Tensor, Tensor]:
        named = self.named(weights)
        named |= {key: named[key].detach() for key in self._frozen}
        # cuDNN's recurrent layers want the address of weights that under torch.func have none.
        plainly = torch.backends.cudnn.flags(enabled=False, allow_tf32=False)
        with plainly if self._is_recurrent else nullcontext():
            module = self.module.train(training)
            logits, features = torch.func.functional_call(module, named, (inputs,))
        return logits, features

    def logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        return self.forward(weights, inputs)[0]

    def loss(self, weights: Tensor, inputs: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
        """Cross-entropy with soft targets, whose scale and sign weight each row."""
        logits, _ = self.forward(weights, inputs, training=True)
        loss = -(targets * (logits + offsets).log_softmax(dim=-1)).sum() / inputs.shape[0]
        for lag in self.module.take_lags():
            loss = loss + (lag - lag.detach())  # for its gradient alone
        return loss


def to_numpy(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().numpy().copy()


class TorchEngine:
    """The coordinator's own gradient steps, on a GPU."""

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


def build(name: str, shape: tuple[int, ...], classes: int, seed: int) -> Classifier:
    """From its name: one of ours, or `package.module:factory`."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if size := TRANSFORMERS.get(name):
            body = FlowTransformer(size, math.prod(shape))
            return Classifier(body, nn.Linear(size.width, classes))
        if ":" not in name and name not in _FACTORIES:
            names = ", ".join([*TRANSFORMERS, *_FACTORIES, "exact", "forest"])
            raise InvalidInput(
                f"there is no model {name!r}; choose from {names}, or give package.module:factory"
            )
        try:
            module = pkgutil.resolve_name((_FACTORIES | _MOVED).get(name, name))(shape, classes)
            if not isinstance(module, nn.Module):
                raise InvalidInput(f"it is a {type(module).__name__}, not a torch module")
            return Classifier.of(module, shape, classes)
        except Exception as error:  # the user's code, which may raise anything
            cause = str(error).partition("\n")[0]
            raise InvalidInput(f"the model {name} cannot be used: {cause}") from error
