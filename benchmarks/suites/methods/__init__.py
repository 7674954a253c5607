"""`methods`: ours beside the published baselines, and a long life of removals in a row."""

from benchmarks.suites.methods import longevity, trial
from benchmarks.suites.methods.report import describe, targets
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.datasets import RT_IOT2022, UNSW_NB15

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = (UNSW_NB15, RT_IOT2022)
SEEDS = (1,)
_OWN_SHARES = {"benchmark": 1.0, "thin": 0.05}  # of its 20% of the rows, what the coordinator keeps


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [
        space.variant("life", setting=longevity.SETTING, devices=20),
        *(
            space.variant(f"{split}-{kind}", setting=f"{split} split, {kind}", own_share=share)
            for split, share in _OWN_SHARES.items()
            for kind in (trial.HONEST, trial.POISONED)
        ),
    ]


def measure(space: Workspace) -> dict[str, Figures]:
    return (longevity.measure if space.setting == longevity.SETTING else trial.measure)(space)
