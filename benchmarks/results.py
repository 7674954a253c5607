"""What a suite writes: raw figures, targets, and tables of means with intervals."""

import math
import operator
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Literal

import numpy as np
from msgspec import Struct
from scipy import stats

from benchmarks.workspace import Figures
from edge_sdk.common.cli.shell import printable

Comparison = Literal["<=", "<", ">=", ">"]
_COMPARE = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}


class Trial(Struct, frozen=True):
    data: str
    seed: int
    arms: dict[str, Figures]


class Target(Struct, frozen=True):
    name: str
    value: float | None  # None: not measured, and so not met
    target: str
    met: bool
    interval: float | None = None  # half the width of the 95% interval of a mean


class Report(Struct, frozen=True):
    suite: str
    seeds: list[int]
    versions: dict[str, str]
    targets: list[Target]
    trials: list[Trial]


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("rescind", "torch", "onnxruntime", "numpy")}
    machine = f"{platform.machine()}, {os.cpu_count()} cores"
    return {**packages, "python": platform.python_version(), "machine": machine}


def half_interval(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    return float(
        stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / math.sqrt(len(values))
    )


def target(name: str, values: Sequence[float], comparison: Comparison, bound: float) -> Target:
    """On the mean of `values`."""
    if not values:
        return Target(name, None, f"{comparison} {bound:g}", met=False)
    mean, interval = float(np.mean(values)), half_interval(values)
    met = _COMPARE[comparison](mean, bound)
    return Target(
        name, round(mean, 3), f"{comparison} {bound:g}", met, interval and round(interval, 3)
    )


def by_data(trials: Iterable[Trial]) -> dict[str, list[Trial]]:
    grouped: dict[str, list[Trial]] = {}
    for trial in trials:
        grouped.setdefault(trial.data, []).append(trial)
    return grouped


def values(trials: Iterable[Trial], arm: str, figure: str) -> list[float]:
    return [t.arms[arm][figure] for t in trials if figure in t.arms.get(arm, {})]


def paired(
    trials: Iterable[Trial],
    first: str,
    second: str,
    figure: str,
    combine: Callable[[float, float], float] = operator.sub,
) -> list[float]:
    """The difference, or another combination, of two arms' figure within each trial."""
    pairs = (values([trial], first, figure) + values([trial], second, figure) for trial in trials)
    return [combine(*pair) for pair in pairs if len(pair) == 2]


def mean_cell(found: Sequence[float], digits: int = 1) -> str:
    if not found:
        return ""
    interval = half_interval(found)
    return f"{np.mean(found):,.{digits}f}" + (f" ± {interval:,.{digits}f}" if interval else "")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(_plain, line)) + " |\n" for line in lines)


def _plain(cell: str) -> str:
    """A file's name must stay text, wherever the table is shown."""
    return re.sub(r"[\\|\[]|<(?![= ])", r"\\\g<0>", printable(cell))


def arms_table(trials: Sequence[Trial], arms: Iterable[str], columns: Mapping[str, str]) -> str:
    """A row for each arm, and a column for each figure under its title."""
    rows = (
        [
            arm,
            str(sum(arm in t.arms for t in trials)),
            *(mean_cell(values(trials, arm, f)) for f in columns),
        ]
        for arm in arms
    )
    return markdown_table(["", "Trials", *columns.values()], rows)


def targets_table(targets: Iterable[Target]) -> str:
    def value(item: Target) -> str:
        if item.value is None:
            return "not measured"
        return f"{item.value:g}" + (f" ± {item.interval:g}" if item.interval else "")

    rows = (
        [t.name, value(t), t.target, "met" if t.met else ("MISSED" if t.value is not None else "")]
        for t in targets
    )
    return markdown_table(["Target", "Value", "Bound", ""], rows)
