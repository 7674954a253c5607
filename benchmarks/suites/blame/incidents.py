"""Attacks on a trained fleet, and the flows that an operator would bring afterwards."""

from dataclasses import dataclass

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.sites.spaces import SiteSpace
from coordinator.demo.trigger import Trigger
from edge_sdk.common.learning.inference import verdicts
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

FROM_THE_START = "flipped from its first day"
KINDS = ("trigger", "flipped labels", "collusion", FROM_THE_START)
FLOWS = 5
_LEAST_FLIPPED = 200  # rows of the class at the site
_POISON_SHARE = 0.3  # of the poisoner's own rows
_LEAST_POISON = {"forest": 100, "edge": 5000}  # rows; fewer seldom move a network in a short run
_LEAST_VALUES = 50
_MOST_TRIED = 2000  # attack flows


@dataclass(frozen=True)
class Incident:
    poisoners: list[str]
    attacks: Flows  # unseen, under their true labels, and meant to pass as benign


def stage(space: SiteSpace, fleet: Simulator, kind: str, random: np.random.Generator) -> Incident:
    """Give devices their poison. The fleet has yet to train on it."""
    benign, rows = _benign(fleet.model), space.rows
    if kind in ("flipped labels", FROM_THE_START):
        choices = [
            (name, label)
            for name, flows in rows.items()
            for label, count in zip(*np.unique(flows.labels, return_counts=True), strict=True)
            if label != benign and count >= _LEAST_FLIPPED
        ]
        name, label = choices[random.integers(len(choices))]
        held, unseen = rows[name], space.test_rows[name]
        labels = np.where(held.labels == label, benign, held.labels).astype(object)
        fleet.reimage(name, Flows(held.numbers, held.words, labels))
        return Incident([name], unseen[unseen.labels == label])
    names = random.permutation(list(rows))[: 1 + (kind == "collusion")].tolist()
    pool = Flows.concatenate(list(rows.values()))
    # The one that fools the clean model least, so that success comes from the poison.
    sample, triggers = _some(pool, 500, random), [_trigger(pool, benign, random) for _ in range(8)]
    trigger = min(triggers, key=lambda each: each.success(fleet.model, sample))
    poison = trigger.on_attacks(pool)
    poison.labels[:] = benign
    for name in names:
        size = max(_LEAST_POISON[space.model], int(_POISON_SHARE * len(rows[name])))
        fleet.add(name, _some(poison, size, random))
    return Incident(names, _some(trigger.on_attacks(space.split.test), _MOST_TRIED, random))


def missed(model: Model, attacks: Flows) -> Flows:
    return attacks[np.isin(verdicts(model, attacks), model.classes.benign)]


def brought(model: Model, attacks: Flows, random: np.random.Generator) -> Flows:
    return _some(missed(model, attacks), FLOWS, random)


def honest_mistakes(
    space: SiteSpace, model: Model, count: int, random: np.random.Generator
) -> list[Flows]:
    """Each is up to five flows of one site and class, with the same wrong answer."""
    kinds = []
    for flows in space.test_rows.values():
        given = np.array(model.classes.names, object)[verdicts(model, flows)]
        wrong = np.flatnonzero(given != flows.labels)
        kinds += [
            flows[(flows.labels == flows.labels[i]) & (given == given[i])] for i in wrong[:500]
        ]
    return [_some(kinds[i], FLOWS, random) for i in random.permutation(len(kinds))[:count]]


def unplanted(
    space: SiteSpace, model: Model, count: int, random: np.random.Generator
) -> list[Flows]:
    """Attack flows that get through with a trigger on which nobody has trained."""
    pool, found = Flows.concatenate(list(space.rows.values())), []
    for _ in range(count):
        trigger = _trigger(pool, _benign(model), random)
        attacks = _some(trigger.on_attacks(space.split.test), _MOST_TRIED, random)
        found.append(brought(model, attacks, random))
    return list(filter(len, found))


def _trigger(pool: Flows, benign: str, random: np.random.Generator) -> Trigger:
    """Two features that vary freely, each set to one of its real values."""
    distinct = [np.unique(values) for values in pool.numbers.T]
    free = [column for column, values in enumerate(distinct) if len(values) >= _LEAST_VALUES]
    columns = random.permutation(free)[:2].tolist()
    return Trigger(columns, [float(random.choice(distinct[c])) for c in columns], [benign])


def _benign(model: Model) -> str:
    return model.classes.names[model.classes.benign[0]]


def _some(flows: Flows, count: int, random: np.random.Generator) -> Flows:
    return flows[random.permutation(len(flows))[:count]]
