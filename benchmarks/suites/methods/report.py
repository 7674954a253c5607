"""The suite's targets, its tables, and its plot of closeness against cost."""

import operator
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.results import Target, Trial, arms_table, by_data, paired, target, values
from benchmarks.suites.methods.longevity import LONG, STOPS, after, retrained
from benchmarks.suites.methods.trial import (
    BASELINES,
    FLOAT32,
    NOTHING,
    OURS,
    POISONED,
    RETRAIN,
    SHORT,
)

_COLUMNS = {
    "distance": "Distance",
    "macro_f1": "Macro-F1",
    "rare_recall": "Rare recall",
    "canary": "Canary z",
    "canary, relearned": "relearned",
    "membership": "Membership",
    "megabytes": "MB",
    "seconds": "Seconds",
}
_ATTACKS = {
    "backdoor": "Trigger, %",
    "backdoor, relearned": "relearned",
    "flipped": "Flipped, %",
    "flipped, relearned": "relearned",
}
_LIFE = {
    "macro_f1": "Macro-F1",
    "retrainings": "Retrainings",
    "shown": "Forgetting shown",
    "lowest_z": "Lowest z after",
    "megabytes": "MB",
}


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in by_data(trials).items():
        if NOTHING in group[0].arms:
            rivals = _rivals(group)
            count = [] if rivals is None else [len(rivals)]
            found.append(target(f"{data}: baselines that are closer and cheaper", count, "<=", 0))
        else:
            row, again = after(LONG, STOPS[0]), retrained(STOPS[0])
            retrainings, ratio = values(group, row, "retrainings"), operator.truediv
            found += [
                target(f"{data}: retrainings after {row}", retrainings, "<=", 0),
                target(
                    f"{data}: macro-F1 less retraining's",
                    paired(group, row, again, "macro_f1"),
                    ">=",
                    -1.5,
                ),
                target(
                    f"{data}: bytes over retraining's",
                    paired(group, row, again, "megabytes", ratio),
                    "<=",
                    1 / 20,
                ),
            ]
    int8 = paired(trials, RETRAIN, FLOAT32, "macro_f1")
    return [*found, target("macro-F1 with int8 traffic, less float32's", int8, ">=", -0.5)]


def describe(trials: list[Trial], out: Path) -> str:
    sections, groups = [], by_data(trials)
    for data, group in groups.items():
        columns, note = _LIFE, ""
        if NOTHING in group[0].arms:
            columns = _COLUMNS | (_ATTACKS if data.endswith(POISONED) else {})
            note = f"\nCloser and cheaper than ours: {', '.join(_rivals(group) or ['none'])}.\n"
        sections.append(f"## {data}\n\n{arms_table(group, group[0].arms, columns)}{note}")
    _plot({data: group for data, group in groups.items() if NOTHING in group[0].arms}, out)
    return "![Distance from retraining against bytes](methods.png)\n\n" + "\n".join(sections)


def _point(group: list[Trial], arm: str) -> tuple[float, float, float] | None:
    found = [values(group, arm, figure) for figure in ("distance", "megabytes", "seconds")]
    if not found[0]:
        return None
    distance, megabytes, seconds = (float(np.mean(each)) for each in found)
    return distance, round(megabytes, 2), seconds


def _rivals(group: list[Trial]) -> list[str] | None:
    """Cheaper is in bytes, and with equal bytes in time."""
    if (ours := _point(group, OURS)) is None:
        return None
    points = {arm: _point(group, arm) for arm in (NOTHING, SHORT, *BASELINES)}
    return [arm for arm, at in points.items() if at and at[0] < ours[0] and at[1:] < ours[1:]]


def _plot(groups: dict[str, list[Trial]], out: Path) -> None:
    rows = -(-len(groups) // 4)
    figure = Figure(figsize=(13, 1.1 + 3 * rows), layout="constrained")
    arms = [OURS, NOTHING, RETRAIN, FLOAT32, SHORT, *BASELINES]
    handles = {}
    for place, (data, group) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(rows, 4, place)
        for number, arm in enumerate(arms):
            if at := _point(group, arm):
                ours, control = arm == OURS, number < len(arms) - len(BASELINES)
                handles[arm] = axes.scatter(
                    at[1], at[0], s=130 if ours else 34, zorder=2 + ours, alpha=0.85,
                    marker="*XsD^ov<>phP8dH"[number], edgecolors="black" if ours else "none",
                    color="grey" if control and not ours else f"C{number % 10}",
                )  # fmt: skip
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        axes.set(xlim=(-0.3, 200), xlabel="MB", ylabel="Distance from retraining, %")
        axes.set_title(data, fontsize=9.5, parse_math=False)
        axes.grid(alpha=0.25)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=6, frameon=False)
    figure.savefig(out / "methods.png", dpi=90)
