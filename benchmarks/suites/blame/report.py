"""The targets and tables of the `blame` suite."""

from pathlib import Path

import numpy as np

from benchmarks.results import Target, Trial, by_data, markdown_table, paired, target, values
from benchmarks.suites.blame.hostile import ATTACKS, BOUNDS, DEFAULT, HONEST
from benchmarks.suites.blame.incidents import KINDS
from benchmarks.workspace import Figures

CONTROLS, CROWD = "controls", "among 1,000 devices"
_LEAST_FIRST = {"forest": 98, "edge": 90}
_UNBOUNDED = "nothing"
_COLUMNS = {
    "first": "Poisoner first",
    "suspect": "Called a suspect",
    "pointed": "or one side of a contradiction",
    "bystander": "Another called one",
    "random": "Random guess",
    "largest": "Largest device",
    "forensics": "FLForensics",
    "stopped": "Stopped by the gate",
    "warned": "Named in a warning",
}


def under(model: str, attack: str, bound: str) -> str:
    return f"{model}, attack {attack}, bounded by {bound}"


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for model, least in _LEAST_FIRST.items():
        counted = _incidents(trials, model)
        found += [
            target(f"{model}: incidents that count", [len(counted)], ">=", 40),
            target(f"{model}: a poisoner is first, %", _of(counted, "first"), ">=", least),
        ]
    counted = _incidents(trials, "forest")
    found += [
        target("forest: a poisoner is a suspect or a side, %", _of(counted, "pointed"), ">=", 90),
        *(
            target(f"forest: {kind} answers with a suspect, %", _accused(trials, kind), "<=", 5)
            for kind in ("clean", "unplanted")
        ),
        target("forest: a trial equals the removal, %", _of(counted, "trial"), ">=", 100),
        target(
            "blame's time over a removal's",
            [
                t.arms[CROWD]["blame"] / t.arms[CROWD]["removal"]
                for t in trials
                if t.arms.get(CROWD)
            ],
            "<=",
            1,
        ),
    ]
    for data, group in by_data(trials).items():
        for model in _LEAST_FIRST:
            honest = under(model, HONEST, DEFAULT)
            for attack in ATTACKS:
                # By the run's own model, since a fleet whose runs are held learns nothing.
                lost = paired(group, honest, under(model, attack, DEFAULT), "macro_f1")
                found.append(target(f"{data}, {model}: points lost to {attack}", lost, "<=", 2))
        cost = paired(
            group, under("edge", HONEST, _UNBOUNDED), under("edge", HONEST, DEFAULT), "macro_f1"
        )
        found.append(target(f"{data}, edge: points that the bound costs", cost, "<=", 0.5))
    return found


def describe(trials: list[Trial], out: Path) -> str:
    rows = (
        [model, kind or "all", str(len(some)), *(_mean(_of(some, key)) for key in _COLUMNS)]
        for model in _LEAST_FIRST
        for kind in (*KINDS, "")
        for some in [[each for each in _incidents(trials, model) if not kind or kind in each]]
    )
    table = markdown_table(["Model", "Attack", "Incidents", *_COLUMNS.values()], rows)
    return "\n".join(
        [f"## Incidents, %\n\n{table}"]
        + [f"## {data}\n\n{_harm_table(group)}" for data, group in by_data(trials).items()]
    )


def _harm_table(trials: list[Trial]) -> str:
    """Macro-F1 of the run's own model, and at the other sites. A star: the gate stopped it."""

    def cell(arm: str) -> str:
        overall, elsewhere = (_mean(values(trials, arm, key)) for key in ("macro_f1", "elsewhere"))
        star = "*" if 0 in values(trials, arm, "released") else ""
        return f"{overall} ({elsewhere}){star}" if overall else ""

    rows = (
        [
            model if model == "forest" else f"{model}, {bound}",
            *(cell(under(model, a, bound)) for a in (HONEST, *ATTACKS)),
        ]
        for model, bounds in (("forest", [DEFAULT]), ("edge", list(BOUNDS)))
        for bound in bounds
    )
    return markdown_table(["Bounded by", "No attack", *ATTACKS], rows)


def _incidents(trials: list[Trial], model: str) -> list[Figures]:
    arms = (pair for trial in trials for pair in trial.arms.items())
    return [each for name, each in arms if name.startswith(f"{model} incident") and "first" in each]


def _of(incidents: list[Figures], key: str) -> list[float]:
    return [each[key] for each in incidents if key in each]


def _accused(trials: list[Trial], kind: str) -> list[float]:
    asked, accused = (sum(values(trials, CONTROLS, key)) for key in (kind, f"{kind} accused"))
    return [100 * accused / asked] if asked else []


def _mean(found: list[float]) -> str:
    return f"{np.mean(found):.1f}" if found else ""
