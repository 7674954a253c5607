"""`paper`: each paper's own protocol and tables, as far as the data allows."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from unittest.mock import patch

from benchmarks.suites.paper import classes, withdrawals
from benchmarks.suites.paper.report import describe, targets
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.datasets import UNSW_NB15
from coordinator.models.neural.base import network_for
from coordinator.models.neural.network import TorchEngine
from edge_sdk.common.learning import runtime
from edge_sdk.common.readers.arrays import is_array_file
from protocol.arrays import Floats

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]
# The features are from `examples/embed_images.py`, and stand in for the images on a CPU.
DATA = (UNSW_NB15, "cifar100-resnet18.npz", "cifar100-subset.npz")
SEEDS = (42, 123, 1234, 2024, 9999)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return (classes.workspaces if is_array_file(space.data) else withdrawals.workspaces)(space)


def measure(space: Workspace) -> dict[str, Figures]:
    with on_torch(space) if space.compute == "cuda" else nullcontext():
        return (classes.measure if is_array_file(space.data) else withdrawals.measure)(space)


class _Engine(TorchEngine):
    def logits(self, weights: Floats, inputs: Floats) -> Floats:
        return self.predict(weights, inputs)[0]


@contextmanager
def on_torch(space: Workspace) -> Iterator[None]:
    """The simulated devices and the audit compute where the coordinator does."""
    model = model_of(space.founded())
    engine = _Engine(network_for(model, space.compute), model.graphs)
    with patch.object(runtime, "_shared", cache(lambda graphs, threads: engine)):
        yield
