"""`removal`: a site leaves a network, honest or poisoned, beside retraining without it."""

import operator
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

from benchmarks import measures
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
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote, trained
from benchmarks.suites.sites.spaces import SiteSpace, for_edge
from benchmarks.suites.sites.splits import IOT_23, TON_IOT
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.trigger import Trigger
from coordinator.training.metrics import predictions_on
from protocol.model.manifest import Model

DATA = (TON_IOT, IOT_23)
SEEDS = (1, 2, 3)

_HOLDER, _LARGEST, _POISONER = "a class's holder", "the most benign rows", "a poisoner"
_BEFORE, _DEFAULT = "before", "default"
_RETRAIN, _AGAIN = "retrain", "retrain again"
_LEAST_JUDGED = 50  # test rows of a site
_COLUMNS = {
    "macro_f1": "Macro-F1 of those who stay",
    "false_alarms": "False alarms, %",
    "leaver": "Accuracy at the leaver",
    "backdoor": "Backdoor, %",
    "by_method": "Not escalated, %",
    "shown": "Shown, %",
    "canaries/z_after": "Canary z",
    "megabytes": "MB",
    "seconds": "Seconds",
}


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [for_edge(space)]


def measure(space: Workspace) -> dict[str, Figures]:
    trigger = Trigger.choose(space.split.coordinator, model_of(space.joined()), space.seed)
    leavers = _leavers(space)

    def poison_and_train(fleet: Simulator) -> None:
        fleet.add(name := leavers[_POISONER], trigger.poison(space.rows[name], space.seed))
        train_and_promote(fleet)

    def arm(kind: str, way: str) -> Figures:
        name, is_poisoned = leavers[kind], kind == _POISONER
        origin = (
            space.stage("poisoned", space.joined(), poison_and_train)
            if is_poisoned
            else trained(space)
        )
        seed = space.seed + 1000 * (way == _AGAIN)
        with space.scratch(origin) as copy, closing(Simulator(copy, seed)) as fleet:
            fleet.stop(name)
            found = {} if way == _BEFORE else _remove(fleet, name, way, is_poisoned)
            if is_poisoned:
                found["backdoor"] = trigger.success(fleet.model, space.split.test)
            return (
                found
                | measures.quality(space, fleet.model, [name])
                | _by_site(space, fleet.model, name)
            )

    return {
        f"{kind}: {way}": space.figures(f"{kind} - {way}", partial(arm, kind, way))
        for kind in leavers
        for way in (_BEFORE, _DEFAULT, _RETRAIN, *([_AGAIN] if kind == _HOLDER else []))
    }


def _leavers(space: Workspace) -> dict[str, str]:
    """The honest two teach what no other does: nearly all of a class, and a kind of traffic."""
    classes = space.dataset.classes
    held = {name: Counter(rows.labels) for name, rows in space.rows.items()}
    total = sum(held.values(), Counter[str]())
    return {
        _HOLDER: max(held, key=lambda name: max(held[name][c] / total[c] for c in total)),
        _LARGEST: max(held, key=lambda name: held[name][classes.names[classes.benign[0]]]),
        _POISONER: space.attackers[0],
    }


def _remove(fleet: Simulator, name: str, way: str, compromised: bool) -> Figures:
    asked, expected = ("retrain", "retrain") if way in (_RETRAIN, _AGAIN) else ("auto", "subtract")
    forget = partial(fleet.forget, [name], method=asked, compromised=compromised)
    return measures.cost(fleet, expected, forget)


def _by_site(space: Workspace, model: Model, leaver: str) -> Figures:
    """Accuracy on each one's own traffic."""
    sites = space.test_rows if isinstance(space, SiteSpace) else {}
    return {
        "leaver" if name == leaver else f"site/{name}": predictions_on(model, rows).accuracy()
        for name, rows in sites.items()
        if len(rows) >= _LEAST_JUDGED
    }


def _worst_site(trials: list[Trial], kind: str, way: str) -> list[float]:
    """In each trial, the most points of accuracy by which a site is under retraining."""
    pairs = ([trial.arms.get(f"{kind}: {each}") for each in (way, _RETRAIN)] for trial in trials)
    return [
        max((theirs[k] - ours[k] for k in ours if k.startswith("site/")), default=0.0)
        for ours, theirs in pairs
        if ours and theirs
    ]


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in by_data(trials).items():
        for kind in (_HOLDER, _LARGEST, _POISONER):
            gap = paired(group, f"{kind}: {_DEFAULT}", f"{kind}: {_RETRAIN}", "macro_f1")
            found.append(target(f"{data}, {kind}: macro-F1 less retraining's", gap, ">=", -1))
        ours, theirs = f"{_POISONER}: {_DEFAULT}", f"{_POISONER}: {_RETRAIN}"
        before = values(group, f"{_POISONER}: {_BEFORE}", "backdoor")
        found += [
            target(f"{data}: backdoor success before, %", before, ">=", 50),
            target(
                f"{data}: backdoor less retraining's",
                paired(group, ours, theirs, "backdoor"),
                "<=",
                2,
            ),
            *(
                target(f"{data}: {cost} over retraining's", ratios, "<=", 1 / 8)
                for cost in ("megabytes", "device_steps")
                for ratios in [paired(group, ours, theirs, cost, operator.truediv)]
            ),
        ]
    return found


def describe(trials: list[Trial], out: Path) -> str:
    def gaps(group: list[Trial], arm: str) -> list[str]:
        kind, way = arm.split(": ")
        gap = paired(group, arm, f"{kind}: {_RETRAIN}", "macro_f1")
        return [arm, mean_cell(gap), mean_cell(_worst_site(group, kind, way))]

    header = ["Against retraining", "Macro-F1", "Accuracy lost at the worst site"]
    return "\n".join(
        f"## {data}\n\n{arms_table(group, arms, _COLUMNS)}\n"
        + markdown_table(header, (gaps(group, a) for a in arms if not a.endswith(_RETRAIN)))
        for data, group in by_data(trials).items()
        for arms in [group[0].arms]
    )
