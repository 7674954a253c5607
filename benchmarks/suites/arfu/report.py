"""The suite's tables, with what each of the paper's modules adds."""

from pathlib import Path

from benchmarks.results import Trial, arms_table, by_data, markdown_table, mean_cell, paired
from benchmarks.suites.arfu.targets import time_saved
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
