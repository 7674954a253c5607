"""`arfu`: honest and hostile withdrawals, alone and together, beside retraining and the paper."""

from benchmarks.suites.arfu.report import describe, targets
from benchmarks.suites.arfu.trial import measure
from benchmarks.suites.sites.spaces import for_edge
from benchmarks.suites.sites.splits import IOT_23, TON_IOT
from benchmarks.workspace import Workspace
from coordinator.demo.datasets import UNSW_NB15

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = (TON_IOT, IOT_23, UNSW_NB15)
SEEDS = (1, 2, 3)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [for_edge(space)]
