"""The same model in torch eager, as a device that had torch would run it."""

from collections.abc import Callable

import torch

from coordinator.models.neural.classifier import Classifier
from coordinator.models.neural.network import build

BATCH = 64


def stepper(module: Classifier, inputs: int, *, fused: bool) -> Callable[[], None]:
    optimiser = torch.optim.Adam(module.parameters(), 1e-4, fused=fused)
    rows, labels = 2 * torch.rand(BATCH, inputs) - 1, torch.arange(BATCH) % module.head.out_features

    def step() -> None:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(rows)[0], labels).backward()
        optimiser.step()

    return step


def train_once(name: str, inputs: int, classes: int, steps: int) -> None:
    step = stepper(build(name, (inputs,), classes, seed=0), inputs, fused=True)
    for _ in range(steps):
        step()
