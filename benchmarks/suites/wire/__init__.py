"""`wire`: bytes on the devices' sockets and latency, over four links, beside Flower."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.results import Target, Trial, by_data, markdown_table, paired, target, values
from benchmarks.simulator import Simulator
from benchmarks.suites.wire import flower, links, removals, rounds
from benchmarks.suites.wire.links import LINKS, LOOPBACK, LTE, Link
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.datasets import UNSW_NB15
from coordinator.store.records import Recipe

DATA = (UNSW_NB15,)
SEEDS = (1,)
OURS, SMALL, HEAD, FULL, IDLE = "Rescind", "1,290 values", "head round", "full round", "idle minute"
_RUNTIMES = (flower.GRPC, flower.SUPERLINK)
_RIVALS = (flower.INT8, flower.GRPC)
_COLUMNS = {
    "down": "Bytes down",
    "up": "Bytes up",
    "leaver_down": "Leaver's down",
    "leaver_up": "Leaver's up",
    "p50": "p50, ms",
    "p95": "p95, ms",
    "samples": "Samples",
}


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [dataclasses.replace(space, devices=5)]


def measure(space: Workspace) -> dict[str, Figures]:
    small, pair = rounds.small_fleet(space), space.variant("pair", devices=rounds.DEVICES).joined()
    sizes = {SMALL: rounds.SMALL, FULL: model_of(pair).graphs.parameters}
    found: dict[str, Figures] = {}
    for link in LINKS:
        arms: dict[tuple[str, str], Callable[..., Figures]] = {}
        for what, origin in ((SMALL, small), (FULL, pair)):
            arms[what, OURS] = partial(rounds.training_rounds, space, origin, link)
            arms |= {(what, r): partial(flower.rounds, r, link, sizes[what]) for r in _RIVALS}
        if link == LOOPBACK:
            arms[FULL, f"{OURS}, not stored"] = partial(arms[FULL, OURS], stored=False)
        found |= _in_turns(space, link, arms) | _events(space, link)
    for key, arm in {
        (HEAD, OURS): partial(rounds.head_rounds, space, small, LOOPBACK),
        (SMALL, flower.SUPERLINK): partial(flower.rounds, flower.SUPERLINK, LOOPBACK, rounds.SMALL),
    }.items():
        found[_arm(LOOPBACK, *key)] = space.figures(_arm(LOOPBACK, *key), arm)
    idlers = {OURS: partial(rounds.idle_minute, space, pair)}
    for who, arm in (idlers | {r: partial(flower.idle_minute, r) for r in _RUNTIMES}).items():
        found[_arm(LOOPBACK, IDLE, who)] = space.figures(_arm(LOOPBACK, IDLE, who), arm)
    return found


def targets(trials: list[Trial]) -> list[Target]:
    def bytes_of(what: str, figure: str = "bytes") -> list[float]:
        return values(trials, _arm(LOOPBACK, what), figure)

    def over_grpc(link: Link, what: str, figure: str = "p50") -> list[float]:
        """With the same codec."""
        ours, theirs = _arm(link, what), _arm(link, what, flower.INT8)
        return paired(trials, ours, theirs, figure, operator.truediv)

    leaver = np.add(bytes_of("arfu", "leaver_down"), bytes_of("arfu", "leaver_up"))
    raw = [2 * 4 * count for count in bytes_of(FULL, "values")]
    return [
        target("bytes of a training round of 1,290 values", bytes_of(SMALL), "<=", 4000),
        target("bytes of a head round of 1,290 values", bytes_of(HEAD), "<=", 4000),
        target(
            "a full round over its float32 size", list(np.divide(bytes_of(FULL), raw)), "<=", 0.27
        ),
        target("bytes of an idle minute, presence included", bytes_of(IDLE), "<=", 2 * 145),
        *(
            target(f"{what}: bytes over Flower's", over_grpc(LOOPBACK, what, "bytes"), "<=", 1.1)
            for what in (SMALL, FULL)
        ),
        target(f"{SMALL}: time over Flower's, loopback", over_grpc(LOOPBACK, SMALL), "<=", 2),
        target(f"{SMALL}: time over Flower's, LTE", over_grpc(LTE, SMALL), "<", 1),
        target(f"{FULL}: time over Flower's, loopback", over_grpc(LOOPBACK, FULL), "<=", 2),
        target("bytes of arfu's leaver", list(leaver), "<=", 2e6),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    def row(group: list[Trial], arm: str) -> list[str]:
        means = [values(group, arm, figure) for figure in _COLUMNS]
        cells = [
            f"{np.mean(x):,.{int(np.mean(x) < 100 and np.mean(x) % 1 > 0)}f}" if x else ""
            for x in means
        ]
        return [arm, *cells] if any(cells) else [arm, "not measured", *cells[1:]]

    return "\n".join(
        f"## {data}\n\n"
        + markdown_table(["", *_COLUMNS.values()], (row(group, a) for a in group[0].arms))
        for data, group in by_data(trials).items()
    )


def _arm(link: Link, what: str, who: str = OURS) -> str:
    return f"{link.name}, {what}, {who}"


def _in_turns(
    space: Workspace, link: Link, arms: dict[tuple[str, str], Callable[[], Figures]]
) -> dict[str, Figures]:
    """The medians of spells that alternate, so that a machine's moods meet both sides."""
    spells: dict[str, list[Figures]] = {_arm(link, *key): [] for key in arms}
    for number in range(link.repeats):
        for name, arm in zip(spells, arms.values(), strict=True):
            spells[name].append(space.figures(f"{name}, spell {number}", arm))
    return {
        name: {key: float(np.median([each[key] for each in found])) for key in min(found, key=len)}
        for name, found in spells.items()
    }


def _events(space: Workspace, link: Link) -> dict[str, Figures]:
    exact = space.variant("exact", model="exact", recipe=Recipe(rounds=1))
    sessions = []
    for each, session in ((space, removals.on_a_network), (exact, removals.on_the_exact_model)):
        run = partial(session, each, each.stage("trained", each.joined(), Simulator.train), link)
        sessions += [each.figures(f"{link.name}, session {n}", run) for n in range(link.sessions)]
    found = {}
    for event in (removals.ENROLMENT, "subtract", "arfu", "feddam", "retrain", "exact"):
        done = [session for session in sessions if f"{event}/seconds" in session]
        sizes = [key for key in _COLUMNS if done and f"{event}/{key}" in done[0]]
        figures = {key: float(np.mean([each[f"{event}/{key}"] for each in done])) for key in sizes}
        timing = links.latency([each[f"{event}/seconds"] for each in done]) if done else {}
        found[_arm(link, event)] = figures | {key: float(value) for key, value in timing.items()}
    return found
