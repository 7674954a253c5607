"""`audit`: does a receipt's "shown" hold, does it last, and how often is utility misjudged?"""

from functools import partial
from pathlib import Path

from benchmarks.results import (
    Target,
    Trial,
    arms_table,
    by_data,
    markdown_table,
    paired,
    target,
    values,
)
from benchmarks.suites.audit import calibration, relapse
from benchmarks.suites.audit.calibration import BAD, DEPLOYED, GOOD, REFUSED, SIZES
from benchmarks.suites.audit.reimaging import Scene
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.datasets import UNSW_NB15

DATA = (UNSW_NB15,)
SEEDS = tuple(range(1, 11))
_ARMS = ("poisoned", "withdrawn", "retrained")
_VERDICTS = ("passed", "inconclusive", "failed", DEPLOYED, REFUSED)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [space]


def measure(space: Workspace) -> dict[str, Figures]:
    scene = Scene(space)
    trained, *removals = folders = [scene.poisoned, scene.withdrawn, scene.retrained]
    arms = {name: partial(scene.judge, each) for name, each in zip(_ARMS, folders, strict=True)}
    arms["utility"] = partial(calibration.measure, space, trained, removals)
    arms["class"] = partial(relapse.measure, space, trained)
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in by_data(trials).items():
        shown = [trial for trial in group if trial.arms["withdrawn"].get("shown")]
        gaps = paired(shown, "withdrawn", "retrained", "backdoor")
        name = f"{data}: backdoor over retraining's, at worst, of {len(shown)} shown"
        found.append(target(name, sorted(gaps)[-1:], "<=", 3))
        for way in (
            relapse.FORGOTTEN,
            *(w for w, (_, retires) in relapse.FURTHER.items() if retires),
        ):
            name = f"{data}: a forgotten class's accuracy at worst, {way}"
            found.append(target(name, sorted(values(group, "class", way))[-1:], "<", 1))
        for size in SIZES:
            refused, deployed = (
                _share(group, size, GOOD, REFUSED),
                _share(group, size, BAD, DEPLOYED),
            )
            found += [
                target(f"{data}, {size} rows: good removals refused, %", refused, "<=", 2),
                target(f"{data}, {size} rows: bad removals deployed, %", deployed, "<=", 5),
            ]
    return found


def describe(trials: list[Trial], out: Path) -> str:
    columns = {
        "macro_f1": "Macro-F1",
        "backdoor": "Backdoor, %",
        "canary": "Canary z",
        "shown": "Shown, %",
        "by_arfu": "By arfu, %",
    }
    return "\n".join(
        f"## {data}\n\n{arms_table(group, _ARMS, columns)}\n{_verdicts_table(group)}\n"
        + arms_table(group, ["class"], {name: name for name in group[0].arms["class"]})
        for data, group in by_data(trials).items()
    )


def _counts(trials: list[Trial], size: int, kind: str) -> dict[str, float]:
    return {v: sum(values(trials, "utility", f"{size}/{kind}/{v}")) for v in _VERDICTS}


def _share(trials: list[Trial], size: int, kind: str, verdict: str) -> list[float]:
    counts = _counts(trials, size, kind)
    return [100 * counts[verdict] / total] if (total := counts[DEPLOYED] + counts[REFUSED]) else []


def _verdicts_table(trials: list[Trial]) -> str:
    rows = (
        [str(size), kind, *(f"{n:,.0f}" for n in _counts(trials, size, kind).values())]
        for size in SIZES
        for kind in (GOOD, BAD)
    )
    return markdown_table(["Validation rows", "Removals", *_VERDICTS], rows)
