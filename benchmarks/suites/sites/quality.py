"""How well each model detects, what its first run costs, and what the gate makes of that run."""

import time
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from benchmarks import measures, pooled
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.suites.sites.splits import site_split
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.datasets import Split
from coordinator.store.records import Run
from coordinator.training.metrics import Predictions, predictions_on
from protocol.errors import RescindError
from protocol.model.encoder import Flows

_FIRST_RUN = "first-run.json"


class FirstRun(msgspec.Struct, frozen=True):
    run: Run  # as the gate left it
    seconds: float
    megabytes: float


def train_and_promote(fleet: Simulator, rounds: int | None = None) -> Run:
    """The run as the gate left it. A held model is in service afterwards."""
    run = fleet.train(rounds)
    if run.state == "failed":
        raise RescindError(f"the run failed: {run.note}")
    if run.state == "held":
        fleet.promote()
    return run


def trained(space: Workspace) -> Path:
    """A fleet whose first model is in service, whatever the gate has ruled."""

    def train(fleet: Simulator) -> None:
        started, carried = time.process_time(), fleet.broker.bytes_carried
        run = train_and_promote(fleet)
        spent = time.process_time() - started, (fleet.broker.bytes_carried - carried) / 1e6
        if run.state == "rejected":  # its model is gone
            fleet.train(hold=True)
            fleet.promote()
        (fleet.folder / _FIRST_RUN).write_bytes(msgspec.json.encode(FirstRun(run, *spent)))

    return space.stage("trained", space.joined(), train)


def first_run(space: Workspace) -> Figures:
    folder = trained(space)
    first = msgspec.json.decode((folder / _FIRST_RUN).read_bytes(), type=FirstRun)
    return measures.quality(space, model_of(folder)) | {
        "base_macro_f1": measures.quality(space, model_of(space.joined()))["macro_f1"],
        "seconds": first.seconds,
        "megabytes": first.megabytes,
        **{state: 100 * (first.run.state == state) for state in ("published", "held", "rejected")},
    }


def lightgbm(space: SiteSpace) -> Figures:
    """One site's rows would choose its class weights badly, so a fifth of every site's do."""
    tuning = site_split(space.data, space.seed, tuning=True)
    validation = Flows.concatenate(list(tuning.test.values()))
    split = Split(list(tuning.training.values()), validation, space.split.test)
    return pooled.lightgbm(space.dataset, split, space.seed)


def each_alone(space: SiteSpace) -> Figures:
    """A fleet of one for each site. Its model answers all test rows, and then its site's only."""
    everywhere, at_home = [], []
    for name, rows in space.rows.items():
        with space.scratch(space.founded()) as copy, closing(Simulator(copy, space.seed)) as fleet:
            fleet.join(name, rows)
            fleet.settle()
            train_and_promote(fleet)
            everywhere.append(measures.quality(space, fleet.model))
            at_home.append(predictions_on(fleet.model, space.test_rows[name]))
    labels, predicted = np.hstack([(each.labels, each.predicted) for each in at_home])
    together = Predictions(labels, predicted, np.ones_like(labels), space.dataset.classes)
    return {
        "macro_f1": float(np.mean([each["macro_f1"] for each in everywhere])),
        "false_alarms": float(np.mean([each["false_alarms"] for each in everywhere])),
        "best_macro_f1": max(each["macro_f1"] for each in everywhere),
        "own_macro_f1": together.macro_f1(),
    }
