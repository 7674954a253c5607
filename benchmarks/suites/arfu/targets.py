"""What the suite holds `arfu` to."""

import operator
from collections.abc import Iterator

from msgspec.structs import replace

from benchmarks.results import Target, Trial, by_data, paired, target, values
from benchmarks.suites.arfu.trial import CHEATS, SLEEPERS, TRUSTED, UNPOISONED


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
