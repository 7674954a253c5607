"""The suite's tables, with the paper's figures in a column of their own."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from benchmarks.results import Trial, by_data, markdown_table, mean_cell, values
from benchmarks.suites.arfu import plots
from benchmarks.suites.arfu.concurrency import ROUND_TRIPS
from benchmarks.suites.arfu.targets import rare_recall, time_saved
from benchmarks.suites.arfu.trial import ABLATIONS, SWEEPS

# As the paper reports them for UNSW-NB15, with its own model, split and attacks.
_PAPER_DATA = "UNSW-NB15"
_PAPER = {
    "retrain": "F1 87.3, rare 78.4, false alarms 3.1",
    "arfu": "F1 87.1, rare 77.6, false alarms 3.4, membership 2.4",
    "without AHAG": "F1 83.1, rare 58.2",
    "without DPLCP": "F1 86.8, rare 76.9",
    "without MRIVA": "F1 86.9, rare 77.1",
    "BadUnlearn f = 0.1": "8.2",
    "BadUnlearn f = 0.2": "9.7",
    "without AHAG, attacked": "9.1",
    "without DPLCP, attacked": "52.7",
    "without MRIVA, attacked": "69.4",
    "in turn, 50 ms": "83.5 s",
    "together, 50 ms": "47.4 s",
}
_QUALITY = {"macro_f1": "Macro-F1", "false_alarms": "False alarms, %"}
_HONEST = _QUALITY | {
    "membership": "Membership",
    "canaries/z_after": "Canary z",
    "by_method": "Deployed, %",
    "seconds": "Seconds",
}
_HOSTILE = {"backdoor": "Attack success, %", "escalated": "Escalated, %"} | _QUALITY
_CONCURRENT = _QUALITY | {"seconds": "Seconds", "waves": "Waves", "by_method": "By arfu, %"}


def describe(trials: list[Trial], out: Path) -> str:
    return "\n".join(_section(data, group, out) for data, group in by_data(trials).items())


def _section(data: str, trials: list[Trial], out: Path) -> str:
    arms = trials[0].arms
    honest = ["original", "retrain", "arfu", *ABLATIONS, *SWEEPS]
    hostile = [name for name, figures in arms.items() if "escalated" in figures]
    concurrent = [name for name, figures in arms.items() if "waves" in figures]
    planted, dormant = (mean_cell(values(trials, "original", f)) for f in ("backdoor", "dormant"))
    sooner = (f"{mean_cell(time_saved(trials, link))}% at {link}" for link in ROUND_TRIPS)
    pictures = (f"![{path.stem}]({path.name})" for path in plots.draw(data, trials, out))
    parts = [
        f"## {data}",
        "### An honest withdrawal",
        _table(trials, honest, _HONEST),
        "### Hostile withdrawals",
        f"Before any withdrawal, attack success is {planted}% (dormant: {dormant}%).",
        _table(trials, hostile, _HOSTILE),
        "### Three withdrawals",
        f"In turn is without the scheduler. Together is sooner by {' and '.join(sooner)}.",
        _table(trials, concurrent, _CONCURRENT),
        *pictures,
    ]
    return "\n\n".join(part.rstrip() for part in parts) + "\n"


def _table(trials: list[Trial], arms: Iterable[str], columns: Mapping[str, str]) -> str:
    paper = _PAPER if trials[0].data == _PAPER_DATA else {}

    def row(arm: str) -> list[str]:
        rare = rare_recall(trials, arm)
        cells = (mean_cell(values(trials, arm, figure)) for figure in columns)
        return [arm, *cells, "" if rare is None else f"{rare:.1f}", paper.get(arm, "")]

    return markdown_table(["", *columns.values(), "Rare recall, %", "The paper's"], map(row, arms))
