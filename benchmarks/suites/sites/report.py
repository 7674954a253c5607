"""The suite's targets and tables."""

import operator
from pathlib import Path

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
from benchmarks.suites.sites import leakage
from benchmarks.suites.sites.leaving import EVERYWHERE, LEFT, NEVER, RETRAINED, STAYING
from benchmarks.suites.sites.splits import IOT_23, TON_IOT

PIECES, CROWDS, COUNTED_ROWS = 200, (100, 1000, 10_000), 1_000_000
HUGE = 100_000
MODELS = ("forest", "exact", "edge")
POOLED, ALONE, CUT = "pooled LightGBM", "each site alone", f"forest, {PIECES} devices"
LOCAL_ONLY = "edge, local steps alone"  # as in a fleet that release 0.1.0 founded
_EDGE_SHARES = {Path(TON_IOT).name: 0.95, Path(IOT_23).name: 0.85}
CORRECTED, TOLD = "forest, with each site's correction", "pooled LightGBM, told each row's site"
LEAKAGE = "what the weights tell"
# Macro-F1 of release 0.2.0 in the same five seeds: of its `forest`, and on dealt rows its `exact`.
_TO_KEEP = {
    Path(TON_IOT).name: 95.12,
    Path(IOT_23).name: 79.09,
    "UNSW-NB15": 58.52,
    "RT-IoT2022": 83.52,
}
_BEHIND_TOLD = {Path(TON_IOT).name: 1, Path(IOT_23).name: 2}  # points, at most
HALF_LEAVE, MEMORY = "half of the sites leave", f"an agent with {COUNTED_ROWS:,} rows"
KEPT_ROW, AUDIT = "one row is kept", "an audit of 1,000 devices"
POISONED = "poisoned runs that halve a recall"
HONEST_FOREST, HONEST_EDGE = "honest runs of forest", "honest runs of edge"
_GATE_ARMS = (POISONED, HONEST_FOREST, HONEST_EDGE)


def among(size: int) -> str:
    return f"a removal among {size:,}"


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in by_data(trials).items():
        if POOLED in group[0].arms:
            found += _on_sites(data, group)
        elif data in _TO_KEEP:
            kept = values(group, "exact", "macro_f1")
            found.append(target(f"{data}: macro-F1 with own rows", kept, ">=", _TO_KEEP[data]))
        if data == Path(TON_IOT).name:
            found += _at_scale(data, group)
        if data == Path(IOT_23).name:
            found += [_better_released(data, group, model) for model in MODELS]
    return found


def _on_sites(data: str, group: list[Trial]) -> list[Target]:
    gap = paired(group, "forest", POOLED, "macro_f1")
    alone, behind = values(group, "forest", "macro_f1"), paired(group, CORRECTED, TOLD, "macro_f1")
    found = [
        target(f"{data}: macro-F1, forest", alone, ">=", _TO_KEEP[data] - 0.5),
        target(f"{data}: macro-F1, forest less {POOLED}", gap, ">=", -1),
        target(f"{data}: macro-F1, {CORRECTED} less {TOLD}", behind, ">=", -_BEHIND_TOLD[data]),
    ]
    found.append(
        target(f"{data}: % caught where {KEPT_ROW}", values(group, KEPT_ROW, "caught"), ">=", 100)
    )
    share = paired(group, "edge", POOLED, "macro_f1", operator.truediv)
    found.append(target(f"{data}: macro-F1, edge over {POOLED}", share, ">=", _EDGE_SHARES[data]))
    for rows in (EVERYWHERE, STAYING):
        left, never = (values(group, HALF_LEAVE, f"{moment}/{rows}") for moment in (LEFT, NEVER))
        name = f"{data}: macro-F1 on {rows} after half left, less never had them"
        found.append(target(name, list(map(operator.sub, left, never)), ">=", -1))
    for arm in _GATE_ARMS:
        runs, held = _counted(group, arm)
        name, share = f"{data}: % held of {runs:,} {arm}", [100 * held / runs] if runs else []
        is_harmful = arm == POISONED
        found.append(target(name, share, ">=", 95) if is_harmful else target(name, share, "<=", 5))
    return found


def _at_scale(data: str, group: list[Trial]) -> list[Target]:
    small, _, large = map(among, CROWDS)
    gap = paired(group, CUT, POOLED, "macro_f1")
    moved = paired(group, "forest", "edge", "megabytes", operator.truediv)
    slower = paired(group, large, small, "slowest", operator.truediv)
    return [
        target(f"{data}: macro-F1, {CUT} less {POOLED}", gap, ">=", -1),
        target(f"{data}: bytes to train, forest over edge", moved, "<", 0.1),
        target(f"{data}: slowest seconds of {large} over {small}", slower, "<=", 2),
        target(f"{data}: slowest seconds of {large}", values(group, large, "slowest"), "<=", 1),
        target(f"{data}: {AUDIT}, in removals", values(group, AUDIT, "removals"), "<=", 10),
        target(f"{data}: bytes to witness", values(group, AUDIT, "witness bytes"), "<=", 2000),
        target(f"{data}: peak MiB of {MEMORY}", values(group, MEMORY, "correction"), "<", 100),
    ]


def _better_released(data: str, group: list[Trial], model: str) -> Target:
    runs = (trial.arms[model] for trial in group if trial.arms.get(model))
    released = [run["published"] for run in runs if run["macro_f1"] > run["base_macro_f1"]]
    return target(f"{data}: % released of {model}'s better first runs", released, ">=", 100)


def _counted(group: list[Trial], arm: str) -> tuple[int, int]:
    return int(sum(values(group, arm, "runs"))), int(sum(values(group, arm, "held")))


def describe(trials: list[Trial], out: Path) -> str:
    return "\n".join(
        "\n".join([f"## {data}\n", *_tables(group)]) for data, group in by_data(trials).items()
    )


def _tables(group: list[Trial]) -> list[str]:
    def cells(arm: str, figures: list[str], digits: int = 1) -> list[str]:
        return [mean_cell(values(group, arm, figure), digits) for figure in figures]

    arms = {arm for trial in group for arm in trial.arms}
    quality = {
        "macro_f1": "Macro-F1",
        "false_alarms": "False alarms, %",
        "base_macro_f1": "Macro-F1 before training",
        "megabytes": "MB",
        "seconds": "Seconds",
        **{state: f"{state.capitalize()}, %" for state in ("published", "held", "rejected")},
    }
    detectors = (POOLED, TOLD, CORRECTED, *MODELS, LOCAL_ONLY, CUT, ALONE)
    tables = [arms_table(group, [name for name in detectors if name in arms], quality)]
    if POOLED in arms:
        alone = {
            "best_macro_f1": "The best site's macro-F1",
            "own_macro_f1": "Each on its own rows",
        }
        columns = [EVERYWHERE, STAYING]
        moments = (
            [moment, *cells(HALF_LEAVE, [f"{moment}/{column}" for column in columns])]
            for moment in (LEFT, RETRAINED, NEVER)
        )
        runs = ([arm, *map(str, _counted(group, arm))] for arm in _GATE_ARMS)
        tables += [
            arms_table(group, [ALONE], alone),
            arms_table(group, [LEAKAGE], leakage.COLUMNS),
            markdown_table([HALF_LEAVE, *columns], moments),
            markdown_table(["The gate", "Runs", "Held or rejected"], runs),
        ]
    if CUT in arms:
        kinds = {"slowest": "The slowest", "median": "Median", "shipping": "Shipping besides"}
        times = ([among(size), *cells(among(size), list(kinds), 2)] for size in (*CROWDS, HUGE))
        peaks = {
            name: f"Peak MiB, {name}" for name in ("idle", "first run", "second run", "correction")
        }
        sizes = {name: name.capitalize() for name in ("rows counted", "cells")}
        tables += [
            markdown_table(["Processor seconds", *kinds.values()], times),
            arms_table(group, [MEMORY], peaks | sizes),
        ]
    return tables
