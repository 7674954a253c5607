"""`arfu`: honest and hostile withdrawals, alone and together, beside retraining and the paper."""

from benchmarks.suites.arfu.report import describe
from benchmarks.suites.arfu.targets import targets
from benchmarks.suites.arfu.trial import measure
from benchmarks.workspace import Workspace
from coordinator.demo import datasets
from coordinator.demo.datasets import RT_IOT2022, UNSW_NB15

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = (UNSW_NB15, RT_IOT2022)
SEEDS = (1,)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [space.variant(f"fold{fold}", fold=fold) for fold in range(datasets.FOLDS)]
