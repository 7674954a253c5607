"""The peak memory of a real agent that grows trees and counts very many rows."""

from functools import partial

import numpy as np

from benchmarks.live import live
from benchmarks.processes import peak_memory
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.workspace import Figures
from coordinator.data.splitting import distinct
from coordinator.store.records import Run
from protocol.errors import RescindError
from protocol.model.encoder import Flows, Schema

_LARGE, _NEIGHBOURS = "large", 3
_JITTER = 0.1  # of a number's logarithm
_MOST_AT_ONCE = 200_000


def agent_peak(space: SiteSpace, rows: int) -> Figures:
    """Over TLS, through two runs. In the second, it scores two forests and reports a change."""
    origin = space.stage(f"{rows} rows", space.founded(), partial(_join, space, rows))
    with live(space, origin) as fleet:
        store, agent = fleet.store, fleet.agents[_LARGE].running.pid
        found = {"idle": peak_memory(agent)}
        for name in ("first run", "second run"):
            number = store.runs.next_number()
            store.runs[number] = Run(number, 1, from_scratch=False)
            fleet.settle()
            found[name] = peak_memory(agent)
            if (run := store.runs[number]).state != "published":
                raise RescindError(f"the run is {run.state}: {run.note}")
        member, ledger = store.members[_LARGE], store.ledger
        counted = ledger.statistics_of(ledger.draft(), member.pseudonym)
        if counted is None or sum(counted.packed.rows) < rows:
            raise RescindError("the large device's counts did not arrive")
        trees = [owned for owned in ledger.base.trees if owned]
        return found | {
            "rows counted": sum(counted.packed.rows),
            "cells": counted.packed.size,
            "trees grown": sum(member.source in owned.sources for owned in trees),
            "leaves": sum(len(owned.tree.splits) + 1 for owned in trees),
        }


def _join(space: SiteSpace, rows: int, fleet: Simulator) -> None:
    """The sites with the most rows grow full trees, over whose leaves all sites' rows spread."""
    fleet.change_recipe(roll_call_seconds=60, round_seconds=3000)
    for name in sorted(space.rows, key=lambda name: -len(space.rows[name]))[:_NEIGHBOURS]:
        fleet.join(name, space.rows[name])
    real, random = Flows.concatenate(space.split.devices), np.random.default_rng(space.seed)
    fleet.join(_LARGE, real[:1])
    held, classes = fleet.devices[_LARGE].rows, len(space.dataset.classes.names)
    while (lacking := rows - sum(held.counts(classes, training_only=True))) > 0:
        drawn = real[
            random.integers(len(real), size=min(2 * lacking, lacking + 1000, _MOST_AT_ONCE))
        ]
        fleet.add(_LARGE, distinct(_jittered(drawn, space.dataset.schema, random))[0])
    fleet.settle()


def _jittered(flows: Flows, schema: Schema, random: np.random.Generator) -> Flows:
    """Ports stay. A duration of zero becomes up to a millisecond, so that such rows differ too."""
    moves = np.array([not name.endswith("port") for name in schema.numeric])
    numbers = flows.numbers * random.lognormal(0, _JITTER * moves, flows.numbers.shape)
    numbers[:, schema.numeric.index("duration")] += random.uniform(0, 1e-3, len(flows))
    return Flows(numbers.astype(np.float32), flows.words, flows.labels)
