"""`methods`: ours beside the published baselines, and a long life of removals in a row."""

from benchmarks.suites.methods import longevity, trial
from benchmarks.suites.methods.report import describe, targets
from benchmarks.suites.sites.spaces import for_edge
from benchmarks.suites.sites.splits import IOT_23, TON_IOT, is_site_set
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.datasets import UNSW_NB15

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = (TON_IOT, IOT_23, UNSW_NB15)
SEEDS = (1,)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    """A long life needs more devices than there are sites."""
    if not is_site_set(space.data):
        return [space.variant("life", setting=longevity.SETTING, devices=20)]
    return [for_edge(space).variant(kind, setting=kind) for kind in (trial.HONEST, trial.POISONED)]


def measure(space: Workspace) -> dict[str, Figures]:
    return (longevity.measure if space.setting == longevity.SETTING else trial.measure)(space)
