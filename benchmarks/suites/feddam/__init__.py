"""`feddam`: classes, rows and devices leave by the auxiliary head, beside every control."""

from benchmarks.suites.feddam.report import describe, targets
from benchmarks.suites.feddam.trial import MAIN_SKEW, measure
from benchmarks.workspace import Workspace
from coordinator.demo.datasets import CIFAR_100, RT_IOT2022, UNSW_NB15
from coordinator.store.records import Recipe
from edge_sdk.common.readers.arrays import is_array_file

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = (CIFAR_100, UNSW_NB15, RT_IOT2022)
SEEDS = (1, 2, 3)

_SKEWS = (MAIN_SKEW, 1.0, 0.1)
_IMAGE_RECIPE = Recipe(
    learning_rate=3e-3,
    tilt=0.0,
    warm_start_steps=400,
    rounds=40,
    local_steps=10,
    devices_per_round=10,
)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    """An image backbone is slow to train, so there is one for each split."""
    if not is_array_file(space.data):
        return [space]
    return [
        space.variant(f"skew{skew:g}", skew=skew, devices=50, model="cnn", recipe=_IMAGE_RECIPE)
        for skew in _SKEWS
        if first_seed
    ]
