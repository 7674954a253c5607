"""`exact`: its quality and `edge`'s on dealt splits, beside pooled LightGBM."""

import dataclasses
import operator
import time
from contextlib import closing
from pathlib import Path

from benchmarks import measures, pooled
from benchmarks.results import Target, Trial, arms_table, by_data, paired, target
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.report import LOCAL_ONLY
from benchmarks.suites.sites.spaces import with_model
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.datasets import RT_IOT2022, UNSW_NB15
from coordinator.store.records import Recipe

DATA = (UNSW_NB15, RT_IOT2022)
SEEDS = (1, 2, 3)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [dataclasses.replace(space, model="exact", recipe=Recipe(rounds=1))]


def measure(space: Workspace) -> dict[str, Figures]:
    arms = {
        "coordinator alone": lambda: measures.quality(space, model_of(space.joined())),
        "pooled LightGBM": lambda: pooled.lightgbm(space.dataset, space.split, space.seed),
        "exact": lambda: _train(space),
        "edge": lambda: _train(with_model(space, "edge")),
        LOCAL_ONLY: lambda: _train(space.variant("local", model="edge", recipe=Recipe())),
    }
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def _train(space: Workspace) -> Figures:
    with space.scratch(space.joined()) as copy, closing(Simulator(copy, space.seed)) as fleet:
        started, carried = time.process_time(), fleet.broker.bytes_carried
        fleet.train()
        return {
            "seconds": time.process_time() - started,
            "megabytes": (fleet.broker.bytes_carried - carried) / 1e6,
            **measures.quality(space, fleet.model),
        }


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in by_data(trials).items():
        share = paired(group, "exact", "pooled LightGBM", "macro_f1", operator.truediv)
        default = paired(group, "edge", "pooled LightGBM", "macro_f1", operator.truediv)
        gain = paired(group, "exact", "coordinator alone", "macro_f1")
        found += [
            target(f"{data}: macro-F1, exact over pooled LightGBM", share, ">=", 0.95),
            target(f"{data}: macro-F1, edge over pooled LightGBM", default, ">=", 0.92),
            target(
                f"{data}: macro-F1, edge less {LOCAL_ONLY}",
                paired(group, "edge", LOCAL_ONLY, "macro_f1"),
                ">=",
                0,
            ),
            target(f"{data}: macro-F1, exact less coordinator alone", gain, ">", 0),
        ]
    return found


def describe(trials: list[Trial], out: Path) -> str:
    columns = {
        "macro_f1": "Macro-F1",
        "false_alarms": "False alarms, %",
        "megabytes": "MB",
        "seconds": "Seconds",
    }
    return "\n".join(
        f"## {data}\n\n{arms_table(group, group[0].arms, columns)}"
        for data, group in by_data(trials).items()
    )
