"""What the suite holds `arfu` to."""

import operator
from collections.abc import Iterator
from itertools import product

from benchmarks.results import Target, Trial, by_data, paired, target, values
from benchmarks.suites.arfu.trial import ATTACKS, DEFENCES_OFF

_RARE_RECALL_DATA = "UNSW-NB15"  # elsewhere the rare classes have too few test rows
_HONEST_REQUESTS = 40


def targets(trials: list[Trial]) -> list[Target]:
    return [
        Target(f"{data}: {item.name}", item.value, item.target, item.met, item.interval)
        for (data, group), part in product(by_data(trials).items(), (_honest, _hostile, _cost))
        for item in part(group)
    ]


def rare_recall(trials: list[Trial], arm: str) -> float | None:
    """Pooled over the rare classes and the trials, in percent."""
    rows = sum(values(trials, arm, "rare_rows"))
    return 100 * sum(values(trials, arm, "rare_hits")) / rows if rows else None


def time_saved(trials: list[Trial], link: str) -> list[float]:
    ratios = paired(trials, f"together, {link}", f"in turn, {link}", "seconds", operator.truediv)
    return [100 * (1 - ratio) for ratio in ratios]


def _honest(trials: list[Trial]) -> Iterator[Target]:
    yield target("deployed by arfu itself, %", values(trials, "arfu", "by_method"), ">=", 100)
    yield target(
        "macro-F1 less retraining's", paired(trials, "arfu", "retrain", "macro_f1"), ">=", -1
    )
    alarms = paired(trials, "arfu", "retrain", "false_alarms")
    yield target("false alarms less retraining's", alarms, "<=", 1)
    if trials[0].data == _RARE_RECALL_DATA:
        ours, retrained = (rare_recall(trials, arm) for arm in ("arfu", "retrain"))
        ratio = [ours / retrained] if ours is not None and retrained else []
        yield target("pooled rare recall over retraining's", ratio, ">=", 0.9)
    passed = [trial.arms["arfu"].get("canaries passed", 0) for trial in trials]
    yield target("canaries passed, %", passed, ">=", 100)
    before = target("", values(trials, "original", "membership"), "<=", 50).value
    advantage = values(trials, "arfu", "membership")
    yield target(f"membership advantage (before: {before})", advantage, "<=", 2.4)
    refused, asked = (sum(values(trials, "honest requests", f)) for f in ("refused", "requests"))
    name = f"honest requests refused, per {_HONEST_REQUESTS} (of {asked:g})"
    yield target(name, [_HONEST_REQUESTS * refused / asked] if asked else [], "<=", 2)


def _hostile(trials: list[Trial]) -> Iterator[Target]:
    for attack in ATTACKS:
        yield target(f"{attack}, success, %", values(trials, attack, "backdoor"), "<", 8)
        if (arm := attack + DEFENCES_OFF) in trials[0].arms:
            yield target(f"{arm}, success, %", values(trials, arm, "backdoor"), ">=", 50)


def _cost(trials: list[Trial]) -> Iterator[Target]:
    yield target("three together, % sooner at 50 ms", time_saved(trials, "50 ms"), ">=", 45)
    change = paired(trials, "together, 50 ms", "in turn, 50 ms", "macro_f1")
    yield target("three together, macro-F1 less in turn", change, ">=", -1)
    ratios = paired(trials, "arfu", "retrain", "seconds", operator.truediv)
    yield target("time over retraining's", ratios, "<=", 1 / 3)
    yield target("commitment, bytes", values(trials, "arfu", "commitment_bytes"), "<=", 256)
