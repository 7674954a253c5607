"""`faults`: real processes over Mosquitto, with every kind of fault in every phase of the work."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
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
SEEDS = tuple(range(1, 11))  # ten in a row give each fault four times in each phase

_ARM = "episode"
NEVER = {
    "lost_requests": "accepted requests lost",
    "unended_requests": "requests that did not end in a receipt",
    "lost_rows": "stored rows lost",
    "kept_rows": "removed or half-added rows kept",
    "lost_receipts": "receipts lost or changed",
    "miscounted_updates": "updates counted twice, or booked without being sent",
    "unaudited_models": "unaudited models served",
    "stale_devices": "devices without the last model at the end",
    "crashes": "processes that died of themselves",
}


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [dataclasses.replace(space, devices=5, skew=2.0, recipe=Recipe(rounds=16))]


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


def _order(seed: int) -> Iterator[str]:
    """For `Episode.play`, which strikes four times in each phase."""
    slots = [(place, turn) for place in range(2) for turn in range(4)]
    slots += [(place, turn) for turn in range(4) for place in range(2, len(PHASES))]
    return (FAULTS[(4 * seed + 3 * place + turn) % len(FAULTS)] for place, turn in slots)


def targets(trials: list[Trial]) -> list[Target]:
    def total(figure: str) -> list[float]:
        return [sum(values(trials, _ARM, figure))]

    return [
        target("faults injected", total("faults"), ">=", 200),
        *(target(name, total(figure), "<=", 0) for figure, name in NEVER.items()),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    sums = Counter[str]()
    for trial in trials:
        sums.update({name: round(value) for name, value in trial.arms[_ARM].items()})
    phases = (*PHASES, "idle")
    rows = ([fault, *(str(sums[f"{fault}/{phase}"]) for phase in phases)] for fault in FAULTS)
    others = (f"- {name}: {count}\n" for name, count in sorted(sums.items()) if "/" not in name)
    return (
        "Faults by the phase that the coordinator's database showed as they struck.\n\n"
        f"{markdown_table(['', *phases], rows)}\n{''.join(others)}"
    )
