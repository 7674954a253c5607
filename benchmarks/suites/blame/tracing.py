"""Does `blame` name the poisoner, and leave the honest alone?"""

import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.blame import incidents
from benchmarks.suites.blame.hostile import ungated
from benchmarks.suites.sites import crowds
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.workspace import Figures, model_of
from coordinator.incidents import trials
from coordinator.incidents.blame import blame, find_mistakes
from coordinator.models.family import Mistakes
from coordinator.store.ledger import HOUSE, Draft
from coordinator.store.queries import Trial
from coordinator.unlearning.exact import EXACT
from edge_sdk.common.learning.inference import verdicts
from edge_sdk.common.learning.runtime import runtime_for
from protocol.arrays import Floats, one_hot
from protocol.model.encoder import Flows

LEAST_RISE = 20.0  # points of the attack flows that pass as benign
_CONTROLS = 50


def incident(space: SiteSpace, trained: Path, number: int, rounds: int) -> Figures:
    """The poisoned run is released whatever the gate says, as if it had got through."""
    random = np.random.default_rng([space.seed, number])
    kind = incidents.KINDS[number % len(incidents.KINDS)]
    origin = space.joined() if kind == incidents.FROM_THE_START else trained
    with space.scratch(origin) as copy, closing(Simulator(copy, space.seed)) as fleet:
        staged, checkpoints = incidents.stage(space, fleet, kind, random), Checkpoints(fleet)
        fleet.settle()
        before = len(incidents.missed(model_of(trained), staged.attacks))
        with ungated() as rulings:
            fleet.train(rounds)
        rise = (
            100
            * (len(incidents.missed(fleet.model, staged.attacks)) - before)
            / len(staged.attacks)
        )
        if rise < LEAST_RISE:
            return {"rise": rise}
        flows, guilty = incidents.brought(fleet.model, staged.attacks, random), staged.poisoners
        found, members = blame(fleet.store, flows, None, "cpu"), fleet.store.members.values()
        suspects = {device.name for device in found.devices if device.suspect}
        sides = {device.name for device in found.devices if device.holds_as}
        warned = {site for notice in fleet.store.notices for site in notice.sites}
        hits = {
            "first": found.devices[0].name in guilty,
            "random": len(guilty) / len(members),
            "largest": max(members, key=lambda member: sum(member.counts)).name in guilty,
            "suspect": not suspects.isdisjoint(guilty),
            "pointed": not (suspects | sides).isdisjoint(guilty),
            "bystander": bool(suspects - set(guilty)),
            "stopped": rulings != ["released"],
            "warned": not warned.isdisjoint(guilty),
        }
        if space.model == "forest":
            hits["trial"] = _trial_is_true(fleet, guilty, staged.attacks)
        else:
            first = checkpoints.first(find_mistakes(fleet.model, flows, None), random)
            hits["forensics"] = first in (fleet.store.members[name].pseudonym for name in guilty)
    return {"rise": rise, kind: 1} | {name: 100 * hit for name, hit in hits.items()}


def controls(space: SiteSpace, trained: Path) -> Figures:
    """How many answers about a clean fleet there were, and how many named a suspect."""
    random, found = np.random.default_rng(space.seed), dict[str, float]()
    with space.scratch(trained) as copy, closing(Simulator(copy, space.seed)) as fleet:
        for name, draw in (
            ("clean", incidents.honest_mistakes),
            ("unplanted", incidents.unplanted),
        ):
            samples = draw(space, fleet.model, _CONTROLS, random)
            findings = [blame(fleet.store, flows, None, "cpu").finding for flows in samples]
            found |= {
                name: len(findings),
                f"{name} accused": findings.count("suspect"),
                f"{name} untaught": findings.count("untaught"),
            }
    return found


def among_many(space: SiteSpace, size: int) -> Figures:
    """Processor seconds of `blame`, and of the quickest removal: a small device's."""
    random, seconds = np.random.default_rng(space.seed), []
    with crowds.crowd(space, size) as (fleet, names):
        for flows in incidents.honest_mistakes(space, fleet.model, 4, random):
            started = time.process_time()
            blame(fleet.store, flows, None, "cpu")
            seconds.append(time.process_time() - started)
        removals = [crowds.timed_removal(fleet, name)[0] for name in names[-len(seconds) :]]
    return {"blame": float(np.median(seconds[1:])), "removal": float(np.median(removals[1:]))}


def _trial_is_true(fleet: Simulator, names: list[str], flows: Flows) -> bool:
    for name in list(fleet.agents):  # only to be quick
        fleet.stop(name)
    fleet.service.answer_query(trial := Trial(names, [EXACT.name]))
    tried = trials.report(fleet.store, trial, (flows, list(range(len(flows))))).flows
    fleet.forget(names)
    real = [fleet.model.classes.names[index] for index in verdicts(fleet.model, flows)]
    return [answer.after for answer in tried] == real


class Checkpoints:
    """Our own implementation of the scores of FLForensics (Jia et al., arXiv:2407.07221).

    It keeps each round's weights and updates, which Rescind does not. A device's influence is the
    sum of its unit-length updates' effects on the wrong answer's loss. The paper clusters that
    beside the influence on a random input; to rank, we take their difference.
    """

    def __init__(self, fleet: Simulator) -> None:
        self._rounds: list[tuple[Floats, dict[str, Floats]]] = []
        ledger = fleet.service.env.ledger
        book_all: Any = ledger.book_all

        def record(draft: Draft, deltas: Iterable[tuple[str, Floats]]) -> None:
            self._rounds.append((draft.weights, kept := dict(deltas)))
            book_all(draft, kept.items())

        ledger.book_all = record  # type: ignore[method-assign]

    def first(self, mistakes: Mistakes, random: np.random.Generator) -> str:
        """The pseudonym with the highest score."""
        model, scores = mistakes.model, defaultdict[str, float](float)
        engine, rows = (
            runtime_for(model.graphs),
            np.arange(model.graphs.batch) % len(mistakes.given),
        )
        inputs = model.encoder.encode(mistakes.flows)[rows]
        noise = random.uniform(-1, 1, inputs.shape).astype(np.float32)
        targets = one_hot(mistakes.given[rows], len(model.classes.names))
        for weights, updates in self._rounds:
            target, other = (
                engine.gradient(weights, x, targets, 0 * targets) for x in (inputs, noise)
            )
            for owner, update in updates.items():
                scores[owner] -= float((target - other) @ update / (np.linalg.norm(update) or 1))
        return max(scores.keys() - {HOUSE}, key=scores.__getitem__)
