"""The peak memory of a real agent that counts very many rows, and fits its correction to them."""

from functools import partial

import numpy as np

from benchmarks.live import live
from benchmarks.processes import peak_memory
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.workspace import Figures
from coordinator.data.splitting import distinct
from coordinator.store.queries import Evaluation
from coordinator.store.records import Run
from coordinator.store.scores import LATEST
from protocol.errors import RescindError
from protocol.model.encoder import Flows, Schema

_LARGE, _NEIGHBOURS = "large", 3
_JITTER = 0.1  # of a number's logarithm
_MOST_AT_ONCE = 200_000


def agent_peak(space: SiteSpace, rows: int) -> Figures:
    """Over TLS, through two runs. It then scores the model with its correction too."""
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
        fleet.service.answer_query(Evaluation())
        if not store.scores[LATEST][_LARGE].corrected:
            raise RescindError("the large device did not score its correction")
        found["correction"] = peak_memory(agent)
        member, ledger = store.members[_LARGE], store.ledger
        counted = ledger.statistics_of(ledger.draft(), member.pseudonym)
        if counted is None or sum(counted.packed.rows) < rows:
            raise RescindError("the large device's counts did not arrive")
        return found | {"rows counted": sum(counted.packed.rows), "cells": counted.packed.size}


def _join(space: SiteSpace, rows: int, fleet: Simulator) -> None:
    """The large device has rows like all sites', and so reaches most pairs of leaves."""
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
