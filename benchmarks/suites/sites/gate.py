"""How often the release gate holds a harmful run, and how often an honest one."""

from collections import Counter
from contextlib import closing

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote, trained
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.workspace import Figures
from coordinator.store.folder import Store
from coordinator.store.scores import HELD
from coordinator.training.metrics import Predictions
from edge_sdk.common.cli.shell import say
from protocol.model.encoder import Flows
from protocol.wire.steps import Cell

HELD_BACK = 50
_POISON_COPIES = 5
_SHORT_ROUNDS = 3

Sites = dict[str, list[Cell]]


def poisoned_runs(space: SiteSpace, most: int) -> Figures:
    """A device joins that calls one site's rows of an attack benign, where few are held back."""
    classes, found = space.dataset.classes, Counter[str]()
    attacked = [pair for pair in _victims(_served_scores(space)) if pair[1] not in classes.benign]
    for site, label in attacked[:most]:
        rows = space.rows[site][space.rows[site].labels == classes.names[label]]
        lies = np.full(len(rows), classes.names[classes.benign[0]], object)
        poison = Flows.concatenate([Flows(rows.numbers, rows.words, lies)] * _POISON_COPIES)
        with space.scratch(trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
            fleet.join("poisoner", poison)
            fleet.settle()
            is_held = fleet.train().state == "held"
            cells = fleet.store.scores[HELD if is_held else fleet.model.version][site].cells
        before, after = (each.among([label]) for each in Predictions.paired(cells, classes))
        if after.accuracy() <= before.accuracy() / 2 < before.accuracy():
            found.update(runs=1, held=is_held)
        else:
            found.update(milder=1, milder_held=is_held)
    return {name: found[name] for name in ("runs", "held", "milder", "milder_held")}


def honest_instalments(space: SiteSpace, instalments: int) -> Figures:
    """Every site adds a random part of its rows before each run. The first run has no rival."""
    random = np.random.default_rng(space.seed)
    parts = {name: random.integers(instalments, size=len(r)) for name, r in space.rows.items()}
    held = 0
    with space.scratch(space.founded()) as copy, closing(Simulator(copy, space.seed)) as fleet:
        for part in range(instalments):
            for name, rows in space.rows.items():
                (fleet.add if part else fleet.join)(name, rows[parts[name] == part])
            fleet.settle()
            is_held = _is_held(fleet)
            held += part > 0 and is_held
    return {"runs": instalments - 1, "held": held}


def honest_further_runs(space: SiteSpace, runs: int) -> Figures:
    """Short ones, on the same rows."""
    with space.scratch(trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
        return {"runs": runs, "held": sum(_is_held(fleet, _SHORT_ROUNDS) for _ in range(runs))}


def _is_held(fleet: Simulator, rounds: int | None = None) -> bool:
    """Or rejected."""
    run = train_and_promote(fleet, rounds)
    if run.state != "published":
        say(f"honest run {run.number} was {run.state}: {run.note}", aside=True)
    return run.state != "published"


def _served_scores(space: SiteSpace) -> Sites:
    """The trained model beside itself, as the sites have scored it."""
    store, sites = Store(trained(space) / "fleet"), Sites()
    with closing(store.database):
        for site, score in store.scores[store.model.version].items():
            answers = Counter[tuple[int, int]]()
            for cell in score.cells:
                answers[cell.label, cell.after] += cell.rows
            sites[site] = [Cell(label, said, said, n) for (label, said), n in answers.items()]
    return sites


def _victims(sites: Sites) -> list[tuple[str, int]]:
    """Each site's classes with enough held-back rows, those with the fewest first."""
    rows = Counter[tuple[str, int]]()
    for site, cells in sites.items():
        for cell in cells:
            rows[site, cell.label] += cell.rows
    return sorted((pair for pair in rows if rows[pair] >= HELD_BACK), key=rows.__getitem__)
