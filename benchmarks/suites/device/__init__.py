"""`device`: what the SDK costs on one core, beside torch eager and against each cost's floor."""

import dataclasses
import operator
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks import board, eager
from benchmarks.results import Target, Trial, by_data, markdown_table, paired, target, values
from benchmarks.simulator import Simulator
from benchmarks.suites.device import footprint, race
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.datasets import UNSW_NB15
from coordinator.models.neural.network import build
from coordinator.store.records import Recipe

DATA = (UNSW_NB15,)
SEEDS = (1, 2, 3)
_MOST_MEBIBYTES = {"edge": 100, "paper": 300}
_RACES = {"CSV": race.on_csv, "Zeek": race.on_zeek}
_BRIEF = Recipe(warm_start_steps=2, rounds=1, local_steps=2, roll_call_seconds=60)


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [dataclasses.replace(space, devices=3)]


def measure(space: Workspace) -> dict[str, Figures]:
    paper = space.variant("paper", model="paper", recipe=_BRIEF, own_share=0.04, devices=30)
    trained = space.stage("trained", space.joined(), Simulator.train)
    few = paper.stage("joined", paper.founded(), partial(_join_two, paper))
    found = {}
    for each, origin in ((space, trained), (paper, few)):
        costs = each.figures("costs", partial(_costs, origin))
        for side in ("SDK", "floor", "eager"):
            found[f"{each.model} {side}"] = {
                key.partition("/")[2]: value for key, value in costs.items() if key.startswith(side)
            }
        agents = partial(footprint.agents, each, origin, withdraws=each is space)
        found[f"{each.model} agent"] = each.figures("agent", agents)
    return found | {
        "files": space.figures("files", partial(footprint.long_files, space, trained)),
        "install": space.figures("install", footprint.install),
        **{form: space.figures(form, partial(timed, space)) for form, timed in _RACES.items()},
    }


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for model, most in _MOST_MEBIBYTES.items():
        speed = paired(trials, f"{model} eager", f"{model} SDK", board.STEP, operator.truediv)
        peak = values(trials, f"{model} agent", "mebibytes")
        alone = paired(trials, f"{model} SDK", f"{model} floor", board.LATENCY, operator.truediv)
        found += [
            target(f"{model}: one flow through score, over its floor", alone, "<=", 2),
            target(f"{model}: a step's speed over torch eager's", speed, ">=", 2),
            target(f"{model}: the agent's peak, MiB", peak, "<", most),
        ]
    short, long = (f"{size:,} rows" for size in footprint.SIZES)
    for command in ("detect", "add"):
        high, low = (values(trials, "files", f"{command} {rows}, MiB") for rows in (long, short))
        name = f"{command}: memory at {long} over that at {short}"
        found.append(target(name, list(np.divide(high, low)), "<=", 1.1))
    for form, least in (("CSV", 1), ("Zeek", 1.5)):
        lead = np.divide(values(trials, form, race.PANDAS), values(trials, form, race.OURS))
        found.append(target(f"detect, {form}: speed over {race.PANDAS}", list(lead), ">=", least))
    return [
        *found,
        target(
            "detect: flows a second",
            values(trials, "files", f"detect {long}, a second"),
            ">=",
            20_000,
        ),
        target("device install: packages", values(trials, "install", "packages"), "<=", 22),
        target("device install: MiB", values(trials, "install", "mebibytes"), "<=", 220),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    def cell(group: list[Trial], arm: str, figure: str) -> str:
        found = values(group, arm, figure)
        return f"{np.mean(found):,.{2 if np.mean(found) < 10 else 0}f}" if found else ""

    sections = []
    for data, group in by_data(trials).items():
        arms = [f"{m} {side}" for m in _MOST_MEBIBYTES for side in ("SDK", "floor", "eager")]
        costs = (
            [name, *(cell(group, a, name) for a in arms), why] for name, why in board.FLOORS.items()
        )
        files = ([name, cell(group, "files", name)] for name in group[0].arms["files"])
        races = (
            [name, *(cell(group, form, name) for form in _RACES)] for name in group[0].arms["Zeek"]
        )
        tables = (
            markdown_table(["", *arms, "The floor is"], costs),
            markdown_table(["edge", ""], files),
            markdown_table([f"Seconds for {race.FLOWS:,} flows", *_RACES], races),
        )
        sections.append("\n".join([f"## {data}\n", *tables]))
    return "\n".join(sections)


def _join_two(space: Workspace, fleet: Simulator) -> None:
    for name in space.attackers[:2]:
        fleet.join(name, space.rows[name])
    fleet.settle()


def _costs(origin: Path) -> Figures:
    """Both sides in one spell, one right after the other."""
    ours, found = board.in_a_process(next(origin.glob("devices/*"))), dict[str, float]()
    for name, cost in ours.items():
        found |= {f"SDK/{name}": cost.found, f"floor/{name}": cost.floor}
    return found | {f"eager/{name}": value for name, value in _eager(origin).items()}


def _eager(origin: Path) -> Figures:
    """With the faster of torch's two Adams. Its detection is the model alone, without parsing."""
    model = model_of(origin)
    name, inputs, classes = model.description.network, model.encoder.width, len(model.classes.names)
    module, rows = build(name, (inputs,), classes, seed=0), torch.rand(256, inputs)
    torch.set_num_threads(1)
    step = min(board.seconds_of(eager.stepper(module, inputs, fused=f)) for f in (False, True))
    with torch.inference_mode():
        many, one = (board.seconds_of(partial(module, each)) for each in (rows, rows[:1]))
    program = (
        f"from {eager.__name__} import train_once; train_once({name!r}, {inputs}, {classes}, 3)"
    )
    return {
        board.STEP: 1e3 * step,
        board.FLOW: 1e6 * many / len(rows),
        board.LATENCY: 1e3 * one,
        board.START: 1e3 * min(board.spend("import torch") for _ in range(3)).seconds,
        board.MEMORY: board.spend(program).mebibytes,
    }
