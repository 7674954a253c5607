"""The suite's targets and tables, with what each of the paper's modules adds."""

import operator
from collections.abc import Iterator
from pathlib import Path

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
from benchmarks.suites.arfu.trial import CHEATS, HONEST, SLEEPERS, SUBTRACT, TRUSTED, UNPOISONED

_QUALITY = {"macro_f1": "Macro-F1", "rare_recall": "Rare recall", "false_alarms": "False alarms, %"}
_HONEST = _QUALITY | {
    "membership": "Membership",
    "canaries/z_after": "Canary z",
    "deviation": "Deviation over tolerance",
    "by_method": "Deployed, %",
    "seconds": "Seconds",
}
_REQUESTS = {name: name.capitalize() for name in ("requests", "suspected", "strayed", "accepted")}
_HOSTILE = {"backdoor": "Attack success, %", "escalated": "Escalated, %"}
_CONCURRENT = _QUALITY | {"seconds": "Seconds", "models": "Models", "by_method": "By arfu, %"}
# An arm that has the module, one that lacks it, and the figure on which it should tell.
_MARGINS = [
    ("The forget gradient", TRUSTED, SUBTRACT, "macro_f1"),
    ("AHAG", TRUSTED, "trusting, without AHAG", "macro_f1"),
    ("AHAG", TRUSTED, "trusting, without AHAG", "rare_recall"),
    ("DPLCP", TRUSTED, "trusting, without DPLCP", "macro_f1"),
    ("DPLCP", "dormant backdoor", "dormant backdoor, without DPLCP", "backdoor"),
    ("MRIVA", "BadUnlearn", "BadUnlearn, without MRIVA", "backdoor"),
]


def describe(trials: list[Trial], out: Path) -> str:
    return "\n".join(_section(data, group) for data, group in by_data(trials).items())


def _section(data: str, trials: list[Trial]) -> str:
    margins = [
        [name, figure, mean_cell(paired(trials, ours, other, figure))]
        for name, ours, other, figure in _MARGINS
    ]
    margins.append(["The scheduler", "% sooner", mean_cell(time_saved(trials))])
    tables = [
        arms_table(trials, ["original", "retrain", SUBTRACT, "arfu", *HONEST], _HONEST),
        arms_table(trials, ["honest requests"], _REQUESTS),
        arms_table(trials, ["original"], {"backdoor": "Open backdoor", "dormant": "Dormant one"}),
        arms_table(trials, [UNPOISONED, *CHEATS, *SLEEPERS], _HOSTILE),
        arms_table(trials, ["in turn", "together"], _CONCURRENT),
        markdown_table(["Module", "Figure", "With it, less without"], margins),
    ]
    return "\n".join([f"## {data}\n", *tables])


def targets(trials: list[Trial]) -> list[Target]:
    return [
        replace(item, name=f"{data}: {item.name}")
        for data, group in by_data(trials).items()
        for item in _targets(group)
    ]


def time_saved(trials: list[Trial]) -> list[float]:
    ratios = paired(trials, "together", "in turn", "seconds", operator.truediv)
    return [100 * (1 - ratio) for ratio in ratios]


def _targets(trials: list[Trial]) -> Iterator[Target]:
    accepted = values(trials, "honest requests", "accepted")
    yield target("honest withdrawals that its checks accept, %", accepted, ">=", 90)
    yield target("deployed by arfu itself, %", values(trials, "arfu", "by_method"), ">=", 90)
    gap = paired(trials, TRUSTED, "retrain", "macro_f1")
    yield target("macro-F1 with every gradient applied, less retraining's", gap, ">=", -1)
    for attack in (name for name in CHEATS if "without" not in name):
        excess = paired(trials, attack, UNPOISONED, "backdoor")
        yield target(f"{attack}, success less retraining's", excess, "<=", 2)
    for attack in (name for name in (*CHEATS, *SLEEPERS) if "without" not in name):
        yield target(f"{attack}, success, %", values(trials, attack, "backdoor"), "<", 8)
    yield target("three together, % sooner", time_saved(trials), ">=", 45)
    change = paired(trials, "together", "in turn", "macro_f1")
    yield target("three together, macro-F1 less in turn", change, ">=", -1)
    yield target("commitment, bytes", values(trials, TRUSTED, "commitment_bytes"), "<=", 256)
