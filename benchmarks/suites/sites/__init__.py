"""`sites`: every model on real sites, the forest's removals and memory, and the release gate."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.suites.sites import (
    auditing,
    crowds,
    gate,
    leakage,
    leaving,
    memory,
    quality,
    report,
)
from benchmarks.suites.sites.report import describe, targets
from benchmarks.suites.sites.spaces import DealtSpace, SiteSpace, with_model
from benchmarks.suites.sites.splits import IOT_23, TON_IOT, is_site_set
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.datasets import RT_IOT2022, UNSW_NB15
from coordinator.store.records import Recipe

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = (TON_IOT, IOT_23, UNSW_NB15, RT_IOT2022)
SEEDS = (1, 2, 3, 4, 5)
_POISONED_RUNS, _INSTALMENTS, _FURTHER_RUNS = 4, 10, 3
_REPEATS = 3  # of a timed removal
_FEW_ROWS = 20  # of each device in the largest crowd, or its counts would fill a disk

Arms = dict[str, Callable[[], Figures]]


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    if is_site_set(space.data):
        return [SiteSpace(space.data, space.seed, space.folder, is_first=first_seed)]
    return [DealtSpace(space.data, space.seed, space.folder)]


def measure(space: Workspace) -> dict[str, Figures]:
    return {name: space.figures(name, arm) for name, arm in arms(space).items()}


def arms(space: Workspace) -> Arms:
    """The cheap ones first."""
    found: Arms = {
        model: partial(quality.first_run, with_model(space, model)) for model in ("forest", "exact")
    }
    if not isinstance(space, SiteSpace):
        return found
    forest, edge = with_model(space, "forest"), with_model(space, "edge")
    found |= {
        report.POOLED: partial(quality.lightgbm, forest),
        report.CORRECTED: partial(quality.corrected, forest),
        report.TOLD: partial(quality.lightgbm, forest, told_sites=True),
        report.LEAKAGE: partial(leakage.measure, forest),
        report.KEPT_ROW: partial(auditing.kept_rows, forest),
        report.HALF_LEAVE: partial(leaving.half_leave, forest),
        report.POISONED: partial(gate.poisoned_runs, forest, _POISONED_RUNS),
        report.HONEST_FOREST: partial(gate.honest_instalments, forest, _INSTALMENTS),
        report.ALONE: partial(quality.each_alone, forest),
    }
    if space.data.name == Path(TON_IOT).name:
        found |= _at_scale(space)
    return found | {
        "edge": partial(quality.first_run, edge),
        report.LOCAL_ONLY: partial(quality.first_run, edge.variant("local", recipe=Recipe())),
        report.HONEST_EDGE: partial(gate.honest_further_runs, edge, _FURTHER_RUNS),
    }


def _at_scale(space: SiteSpace) -> Arms:
    cut = with_model(space, "forest", pieces=report.PIECES)
    found: Arms = {report.CUT: partial(quality.first_run, cut)}
    found |= {
        report.among(n): partial(crowds.removal_times, cut, n, _REPEATS) for n in report.CROWDS
    }
    found[report.AUDIT] = partial(auditing.cost, cut, 1000)
    if space.is_first:
        forest = with_model(space, "forest")
        found[report.MEMORY] = partial(memory.agent_peak, forest, report.COUNTED_ROWS)
        small = with_model(space, "forest", pieces=report.PIECES, most_rows=_FEW_ROWS)
        found[report.among(report.HUGE)] = partial(crowds.removal_times, small, report.HUGE, 1)
    return found
