"""The suite's targets and tables. Each request counts as one observation."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from msgspec.structs import replace

from benchmarks.results import (
    Target,
    Trial,
    arms_table,
    by_data,
    markdown_table,
    mean_cell,
    paired,
    target,
    values,
)
from benchmarks.suites.feddam.arms import ARMS, DEFAULT, PUBLISHED
from benchmarks.workspace import Figures
from coordinator.unlearning.feddam.profiles import CALIBRATED

_COLUMNS = {
    "qualified": "Qualified, %",
    "forget_accuracy": "Forget accuracy",
    "retain_accuracy": "Retain accuracy",
    "called_benign": "Called benign",
    "forget_loss": "Forget loss",
    "membership_auc": "Membership AUC",
    "true_positives": "TPR at 1% FPR",
    "opposed_share": "Opposed steps",
    "forget_alignment": "Forget alignment",
}
_SHARES = ("opposed_share", "forget_alignment")


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in _by_file(trials).items():
        classes = requests(group, "classes")
        if not requests(group, "wire"):
            extra = paired(classes, DEFAULT, "masking", "called_benign")
            found += [
                target(f"{data}: called benign, feddam less masking", extra, "<=", 0),
                target(f"{data}: the same, in the worst request", [max(extra)], "<=", 0),
            ]
            continue
        change = paired(classes, DEFAULT, "before", "retain_accuracy")
        rounding = paired(classes, DEFAULT, "float32", "retain_accuracy")
        wire = requests(group, "wire")
        found += [
            target(
                f"{data}: accuracy before, %",
                values(classes, "before", "retain_accuracy"),
                ">=",
                55,
            ),
            target(
                f"{data}: forget accuracy, %", values(classes, DEFAULT, "forget_accuracy"), "<=", 6
            ),
            target(f"{data}: retain accuracy, size of change", np.abs(change).tolist(), "<=", 1),
            target(
                f"{data}: bytes of a whole request",
                values(wire, "whole request", "request_bytes"),
                "<",
                1.03e7,
            ),
            target(
                f"{data}: bytes of one run", values(wire, "one run", "request_bytes"), "<", 3.2e6
            ),
            target(
                f"{data}: retain accuracy, int8 from float32", np.abs(rounding).tolist(), "<=", 0.5
            ),
        ]
    return found


def describe(trials: list[Trial], out: Path) -> str:
    page = []
    for data, group in (_by_file(trials) | by_data(trials)).items():
        for kind in ("classes", "device", "rows"):
            if found := requests(group, kind):
                page.append(f"## {data}: {kind}\n\n{_table(found)}\n{_margins(found)}")
        if wire := requests(group, "wire"):
            columns = {"request_bytes": "Request", "deployment_bytes": "Deployment"}
            columns["probe_accuracy"] = "Probe accuracy"
            page.append(f"## {data}: bytes\n\n{arms_table(wire, wire[0].arms, columns)}")
    return "\n".join([*page, f"![Retain against forget accuracy]({_frontier(trials, out).name})\n"])


def requests(trials: list[Trial], group: str) -> list[Trial]:
    """Each request of the group as a trial of its own."""
    found: dict[tuple[int, str], dict[str, Figures]] = {}
    for number, trial in enumerate(trials):
        for key, figures in trial.arms.items():
            kind, request, arm = key.split("/")
            if kind == group:
                in_percent = {name: 100 * figures[name] for name in _SHARES if name in figures}
                found.setdefault((number, request), {})[arm] = figures | in_percent
    return [replace(trials[number], arms=arms) for (number, _), arms in found.items()]


def _by_file(trials: list[Trial]) -> dict[str, list[Trial]]:
    return by_data(replace(trial, data=trial.data.partition(", Dirichlet")[0]) for trial in trials)


def _table(found: list[Trial]) -> str:
    return arms_table(found, dict.fromkeys(arm for trial in found for arm in trial.arms), _COLUMNS)


def _margins(found: list[Trial]) -> str:
    """In the requests where both arms qualified."""
    rows, others = [], dict.fromkeys(arm for trial in found for arm in trial.arms)
    for ours, other in itertools.product((DEFAULT, PUBLISHED), others):
        both = [
            trial
            for trial in found
            if all(trial.arms.get(arm, {}).get("qualified", 100) for arm in (ours, other))
        ]
        if ours != other and (margins := paired(both, ours, other, "retain_accuracy")):
            benign = paired(both, ours, other, "called_benign")
            rows.append(
                [ours, other, str(len(margins)), mean_cell(margins, 2), mean_cell(benign, 2)]
            )
    return markdown_table(["", "less", "Pairs", "Retain accuracy", "Called benign"], rows)


def _frontier(trials: list[Trial], out: Path) -> Path:
    """Each line starts at the model before, and passes through the strengths in order."""
    files, places = _by_file(trials), range(len(CALIBRATED.class_strengths))
    figure = Figure(figsize=(3.6 * max(2, len(files)), 3.8), layout="constrained")
    panels = figure.subplots(1, len(files), squeeze=False)[0]
    for axes, (data, group) in zip(panels, files.items(), strict=True):
        found = requests(group, "classes")
        for arm in (each for each in ARMS if each in found[0].arms):
            forget, retain = (
                [
                    np.mean(values(found, "before", key)),
                    *(np.mean(values(found, arm, f"{key}/{place}")) for place in places),
                ]
                for key in ("forget_accuracy", "retain_accuracy")
            )
            axes.plot(forget, retain, "o-", markersize=3, linewidth=1, label=arm)
        axes.set_title(data, parse_math=False, fontsize=10)
        axes.set_xscale("symlog", linthresh=1)
        axes.set(xlabel="forget accuracy, %", ylabel="retain accuracy, %", xlim=(-0.1, 100))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.savefig(out / "feddam-frontier.png", dpi=100)
    return out / "feddam-frontier.png"
