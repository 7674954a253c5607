"""`faults`: real processes over Mosquitto, with every kind of fault in every phase of the work."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from benchmarks.results import Target, Trial, markdown_table, target, values
from benchmarks.simulator import Simulator
from benchmarks.suites.faults.episode import PHASES, Episode
from benchmarks.suites.faults.rig import FAULTS, Rig
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.datasets import UNSW_NB15
from coordinator.store.records import Recipe

DATA = (UNSW_NB15,)
SEEDS = tuple(range(1, 11))  # ten in a row give each fault equally often in each phase
MODELS = ("forest", "edge")

_ARM = "episode"
NEVER = {
    "lost_requests": "accepted requests lost",
    "unended_requests": "requests that did not end in a receipt",
    "lost_rows": "stored rows lost",
    "kept_rows": "removed or half-added rows kept",
    "lost_receipts": "receipts lost or changed",
    "miscounted_updates": "updates counted twice, or booked without being sent",
    "miscounted_statistics": "a forest's counts that no state of a device's rows gives",
    "miscounted_scores": "site scores that miss a held-back row, or count one twice",
    "kept_traces": "trees or scores of removed devices, or erased addresses, kept",
    "failed_joins": "joins that the same command could not finish",
    "failed_runs": "runs that failed",
    "failed_switches": "switches that left the old model",
    "unaudited_models": "unaudited models served",
    "stale_devices": "devices without the last model at the end",
    "crashes": "processes that died of themselves",
}


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    recipes = {"forest": Recipe(rounds=1), "edge": Recipe(rounds=16)}
    return [
        space.variant(model, model=model, setting=model, devices=4, skew=2.0, recipe=recipes[model])
        for model in MODELS
    ]


def measure(space: Workspace) -> dict[str, Figures]:
    def play() -> Figures:
        trained = space.stage("trained", space.joined(), Simulator.train)
        with space.scratch(trained) as folder, closing(Rig(folder, space.seed)) as rig:
            episode = Episode(rig, space.rows, space.split.test, space.seed, _order(space.seed))
            try:
                episode.play()
                return episode.figures()
            finally:
                (space.folder / "processes.log").write_bytes(rig.logs())

    return {_ARM: space.figures(_ARM, play)}


def _order(seed: int) -> Callable[[str], str]:
    turns = Counter[str]()

    def next_fault(phase: str) -> str:
        turns[phase] += 1
        return FAULTS[(3 * seed + 7 * PHASES.index(phase) + turns[phase]) % len(FAULTS)]

    return next_fault


def targets(trials: list[Trial]) -> list[Target]:
    def total(figure: str) -> list[float]:
        return [sum(values(trials, _ARM, figure))]

    def fewest(sums: Counter[str]) -> list[float]:
        return [min(sum(sums[f"{fault}/{phase}"] for fault in FAULTS) for phase in PHASES)]

    return [
        target("faults injected", total("faults"), ">=", 200),
        *(
            target(f"{title}: faults in the phase with fewest", fewest(sums), ">=", 1)
            for title, sums in _sums(trials).items()
        ),
        *(target(name, total(figure), "<=", 0) for figure, name in NEVER.items()),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    phases, page = (*PHASES, "idle"), "Faults by the phase that the fleet was in as they struck.\n"
    for title, sums in _sums(trials).items():
        rows = ([fault, *(str(sums[f"{fault}/{phase}"]) for phase in phases)] for fault in FAULTS)
        others = (f"- {name}: {count}\n" for name, count in sorted(sums.items()) if "/" not in name)
        page += f"\n## {title}\n\n{markdown_table(['', *phases], rows)}\n{''.join(others)}"
    return page


def _sums(trials: list[Trial]) -> dict[str, Counter[str]]:
    sums: dict[str, Counter[str]] = {}
    for trial in trials:
        counts = {name: round(value) for name, value in trial.arms[_ARM].items()}
        sums.setdefault(trial.data, Counter()).update(counts)
    return sums
