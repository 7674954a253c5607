"""`removal`: sites leave a network by the default method, and many do so one after another."""

from pathlib import Path

from benchmarks.results import Target, Trial, by_data
from benchmarks.suites.removal import leavers, longevity
from benchmarks.suites.sites.spaces import for_edge
from benchmarks.suites.sites.splits import IOT_23, TON_IOT, is_site_set
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.datasets import UNSW_NB15

DATA = (TON_IOT, IOT_23, UNSW_NB15)
SEEDS = (1, 2, 3)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    """A long life needs more devices than there are sites."""
    if is_site_set(space.data):
        return [for_edge(space)]
    return [space.variant("life", setting=longevity.SETTING, devices=20)] if first_seed else []


def measure(space: Workspace) -> dict[str, Figures]:
    return (longevity.measure if space.setting == longevity.SETTING else leavers.measure)(space)


def targets(trials: list[Trial]) -> list[Target]:
    return [
        each
        for data, group in by_data(trials).items()
        for each in (longevity if data.endswith(longevity.SETTING) else leavers).targets(
            data, group
        )
    ]


def describe(trials: list[Trial], out: Path) -> str:
    return "\n".join(
        f"## {data}\n\n{(longevity if data.endswith(longevity.SETTING) else leavers).table(group)}"
        for data, group in by_data(trials).items()
    )
