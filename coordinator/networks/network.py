"""A torch module seen as a function of one flat weight vector, as ledger and wire see it."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from coordinator.networks.transformer import EDGE, PAPER, FlowTransformer, Shape
from protocol.arrays import Floats
from protocol.errors import RescindError


class Classifier(nn.Module):
    def __init__(self, features: nn.Module, head: nn.Linear) -> None:
        super().__init__()
        self.features = features
        self.head = head  # registered last, so it ends the flat vector

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(inputs)
        return self.head(features), features


def _transformer(shape: Shape, inputs: int, classes: int) -> Classifier:
    return Classifier(FlowTransformer(shape, inputs), nn.Linear(shape.width, classes))


NETWORKS: dict[str, Callable[[int, int], Classifier]] = {
    "edge": partial(_transformer, EDGE),
    "paper": partial(_transformer, PAPER),
}


def compute_device(compute: str) -> torch.device:
    if compute == "cuda" and not torch.cuda.is_available():
        raise RescindError("torch finds no CUDA device; install its CUDA build, or stay on the CPU")
    return torch.device("cuda" if compute != "cpu" and torch.cuda.is_available() else "cpu")


class Network:
    def __init__(self, name: str, inputs: int, classes: int, device: torch.device) -> None:
        if name not in NETWORKS:
            raise RescindError(f"there is no model {name!r}; choose from {', '.join(NETWORKS)}")
        self.name, self.inputs, self.classes, self.device = name, inputs, classes, device
        self.module = NETWORKS[name](inputs, classes).to(device)
        self.shapes = {key: value.shape for key, value in self.module.named_parameters()}
        self.size = sum(shape.numel() for shape in self.shapes.values())

    def initial_weights(self, seed: int) -> Floats:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            fresh = NETWORKS[self.name](self.inputs, self.classes)
        return to_numpy(nn.utils.parameters_to_vector(fresh.parameters()))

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

    def forward(self, weights: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        logits, features = torch.func.functional_call(self.module, self.named(weights), (inputs,))
        return logits, features

    def logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        return self.forward(weights, inputs)[0]

    def loss(self, weights: Tensor, inputs: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
        """Cross-entropy with soft targets, whose scale and sign weight each row."""
        log_probabilities = (self.logits(weights, inputs) + offsets).log_softmax(dim=-1)
        return -(targets * log_probabilities).sum() / inputs.shape[0]


def to_numpy(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().numpy().copy()
