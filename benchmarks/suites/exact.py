"""`exact`: its quality and `edge`'s beside pooled LightGBM, and a removal from a fleet of 100."""

import dataclasses
import operator
import time
from contextlib import closing
from pathlib import Path

from benchmarks import measures, pooled
from benchmarks.results import Target, Trial, arms_table, by_data, paired, target, values
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.report import LOCAL_ONLY
from benchmarks.suites.sites.spaces import with_model
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.datasets import RT_IOT2022, UNSW_NB15
from coordinator.demo.script import most_common_attack
from coordinator.store.records import Recipe

DATA = (UNSW_NB15, RT_IOT2022)
SEEDS = (1, 2, 3)
_LARGE_FLEET = 100


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [dataclasses.replace(space, model="exact", recipe=Recipe(rounds=1))]


def measure(space: Workspace) -> dict[str, Figures]:
    large = space.variant("large", devices=_LARGE_FLEET)
    large.folder.mkdir(exist_ok=True)
    arms = {
        "coordinator alone": lambda: measures.quality(space, model_of(space.joined())),
        "pooled LightGBM": lambda: pooled.lightgbm(space.dataset, space.split, space.seed),
        "exact": lambda: _train(space),
        "edge": lambda: _train(with_model(space, "edge")),
        LOCAL_ONLY: lambda: _train(space.variant("local", model="edge", recipe=Recipe())),
        "one of 100 leaves, all offline": lambda: _remove_device(large, online=False),
        "one of 100 leaves, all online": lambda: _remove_device(large, online=True),
        "1% of a device's rows leave": lambda: _remove_rows(space),
        "a class leaves": lambda: _remove_class(space),
    }
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def _trained(space: Workspace) -> Path:
    return space.stage("trained", space.joined(), Simulator.train)


def _train(space: Workspace) -> Figures:
    with space.scratch(space.joined()) as copy, closing(Simulator(copy, space.seed)) as fleet:
        started, carried = time.process_time(), fleet.broker.bytes_carried
        fleet.train()
        return {
            "seconds": time.process_time() - started,
            "megabytes": (fleet.broker.bytes_carried - carried) / 1e6,
            **measures.quality(space, fleet.model),
        }


def _remove_device(space: Workspace, *, online: bool) -> Figures:
    """Wall time from the request to its signed receipt, on a coordinator that has just started."""
    largest = max(space.rows, key=lambda name: len(space.rows[name]))
    with space.scratch(_trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
        for name in () if online else fleet.devices:
            fleet.stop(name)
        started = time.perf_counter()
        number = fleet.intake.forget_devices(
            [largest], method="auto", compromised=False, strict=False
        )
        while not fleet.store.requests[number].ended:
            fleet.service.work()
        seconds = time.perf_counter() - started
        if not fleet.store.requests[number].receipt:
            return {}
        return measures.quality(space, fleet.model) | {"seconds": seconds}


def _remove_rows(space: Workspace) -> Figures:
    name, rows = max(space.rows.items(), key=lambda item: len(item[1]))
    with space.scratch(_trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
        return measures.removal(space, fleet, "exact", lambda: fleet.withdraw(name, rows[::100]))


def _remove_class(space: Workspace) -> Figures:
    name = most_common_attack(space.dataset, space.split.coordinator)
    with space.scratch(_trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
        return measures.removal(space, fleet, "exact", lambda: fleet.forget_class(name))


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in by_data(trials).items():
        share = paired(group, "exact", "pooled LightGBM", "macro_f1", operator.truediv)
        default = paired(group, "edge", "pooled LightGBM", "macro_f1", operator.truediv)
        gain = paired(group, "exact", "coordinator alone", "macro_f1")
        seconds = values(group, "one of 100 leaves, all offline", "seconds")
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
            target(f"{data}: seconds to remove one of 100 devices", seconds, "<", 2),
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
