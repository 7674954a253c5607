"""`feddam`: classes, rows and devices leave by the auxiliary head, beside every control."""

from torch import Tensor, nn

from benchmarks.suites.feddam.report import describe, targets
from benchmarks.suites.feddam.trial import MAIN_SKEW, measure
from benchmarks.workspace import Workspace
from coordinator.demo.datasets import UNSW_NB15
from coordinator.store.records import Recipe
from edge_sdk.common.readers.arrays import is_array_file

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = ("cifar100-resnet18.npz", UNSW_NB15)  # the first from `examples/embed_images.py`
SEEDS = (1, 2, 3)

_SKEWS = (MAIN_SKEW, 1.0, 0.1)
_HEAD_RECIPE = Recipe(
    learning_rate=1e-2,
    tilt=0.0,
    warm_start_steps=400,
    rounds=25,
    gradient_rounds=15,
    local_steps=15,
)


class _Restored(nn.Module):
    """The encoder maps the features' range to [-1, 1]. They began at zero, and are sparse."""

    def forward(self, inputs: Tensor) -> Tensor:
        return 16 * nn.functional.normalize(inputs + 1)


def head(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(_Restored(), nn.Linear(shape[0], classes))


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    if not is_array_file(space.data):
        return [space]
    model = f"{__name__}:head"
    return [
        space.variant(f"skew{skew:g}", skew=skew, devices=50, model=model, recipe=_HEAD_RECIPE)
        for skew in _SKEWS
    ]
