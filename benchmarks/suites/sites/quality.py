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
from edge_sdk.store.site_model import site_model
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


def corrected(space: SiteSpace) -> Figures:
    """Each site's device answers its own test rows."""
    labels, predicted, classes = list[int](), list[int](), space.dataset.classes
    with space.scratch(trained(space)) as copy, closing(Simulator(copy, space.seed)) as fleet:
        for name, rows in space.test_rows.items():
            labels += map(classes.names.index, rows.labels)
            predicted += site_model(fleet.devices[name], fleet.model).verdicts(rows)[1].tolist()
    found = Predictions(np.array(labels), np.array(predicted), np.ones(len(labels), int), classes)
    return {"macro_f1": found.macro_f1(), "false_alarms": found.false_alarms()}


def lightgbm(space: SiteSpace, *, told_sites: bool = False) -> Figures:
    """One site's rows would choose its class weights badly, so a fifth of every site's do."""
    tuning, dataset = site_split(space.data, space.seed, tuning=True), space.dataset

    def rows(by_site: dict[str, Flows]) -> list[Flows]:
        if not told_sites:
            return list(by_site.values())
        columns = np.eye(len(by_site), dtype=np.float32)  # one for each site
        return [
            Flows(
                np.hstack([flows.numbers, np.tile(own, (len(flows), 1))]), flows.words, flows.labels
            )
            for flows, own in zip(by_site.values(), columns, strict=True)
        ]

    validation, test = (Flows.concatenate(rows(each.test)) for each in (tuning, space.sites))
    return pooled.lightgbm(dataset, Split(rows(tuning.training), validation, test), space.seed)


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
