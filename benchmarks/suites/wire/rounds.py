"""Rescind's rounds with the training left out, and its idle minute."""

import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
from torch import nn

from benchmarks.idler import without_training
from benchmarks.live import Live, live
from benchmarks.simulator import Simulator
from benchmarks.suites.wire import links
from benchmarks.suites.wire.links import Link
from benchmarks.workspace import Figures, Workspace
from coordinator.data.dataset import Dataset
from coordinator.requests.pipeline import job_for
from coordinator.store.records import Recipe, Run
from coordinator.training.fedavg import train_round
from coordinator.training.learning_rates import LocalTraining
from coordinator.unlearning.feddam import rounds as feddam
from coordinator.unlearning.feddam.profiles import CALIBRATED
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes
from protocol.wire.messages import CHECK_IN_SECONDS

DEVICES = 2
_FEATURES, _CLASSES = 128, 10
SMALL = _CLASSES * (_FEATURES + 1)
_SOONEST_CHECK_IN = CHECK_IN_SECONDS - 255


def head_alone(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Linear(shape[0], classes)


def small_fleet(space: Workspace) -> Path:
    """Its whole model is a head of 1,290 values, on made-up rows."""

    def build(folder: Path) -> None:
        names = [f"class-{index}" for index in range(_CLASSES)]
        numbers = np.random.default_rng(space.seed).random((1000, _FEATURES), np.float32)
        flows = Flows(numbers, np.empty((1000, 0), object), np.array(names * 100, object))
        schema = Schema([f"x{index}" for index in range(_FEATURES)], [], "label")
        dataset = Dataset("", schema, flows, Classes(names, [0]), [], {})
        model, recipe = f"{__name__}:head_alone", Recipe(warm_start_steps=10)
        with closing(
            Simulator.create(folder, dataset, space.seed, model=model, recipe=recipe)
        ) as fleet:
            for number in range(DEVICES):
                fleet.join(f"device-{number}", flows)
            fleet.settle()

    return space.built("small", build)


def training_rounds(space: Workspace, origin: Path, link: Link, stored: bool = True) -> Figures:
    """Each is signed, sealed and booked, and if `stored` on the disk before the next begins."""
    with live(space, origin, link.line, "benchmarks.idler") as fleet, without_training():
        store, draft, run = fleet.store, fleet.store.ledger.draft(), Run(1, 0, False, "failed")

        def play() -> None:
            train_round(fleet.service.env, draft, LocalTraining(1e-3, steps=40))
            if stored:
                with store.database.transaction():
                    store.ledger.save(draft, "run 1")
                    store.runs[1] = run

        return _timed(fleet, link, play) | {"values": len(draft.total)}


def head_rounds(space: Workspace, origin: Path, link: Link) -> Figures:
    """As `feddam` plays them."""
    with live(space, origin, link.line, "benchmarks.idler") as fleet:
        env, last = fleet.service.env, fleet.store.model.classes.names[-1]
        request = fleet.store.requests[fleet.intake.forget_class(last, method="auto", strict=False)]
        run, members = (
            feddam.Run.start(job_for(fleet.store, [request]), env, CALIBRATED, 1.0),
            env.present(),
        )
        return _timed(fleet, link, lambda: run.play_round(members, 0)) | {"values": len(run.head)}


def idle_minute(space: Workspace, origin: Path) -> Figures:
    """What is seen, and a check-in's share on top, since the next is up to 15 minutes away."""
    with live(space, origin) as fleet:
        fleet.service.idle(3)
        start = time.monotonic()
        fleet.service.idle(links.IDLE_SECONDS)
        end = time.monotonic()
        fleet.service.dispatcher.roll_call(list(fleet.lines))
        fleet.service.idle(1)
        quiet = links.traffic(fleet.lines.values(), (start, end), links.IDLE_SECONDS / 60)
        check_in = links.traffic(fleet.lines.values(), (end, np.inf), _SOONEST_CHECK_IN / 60)
        return {key: quiet[key] + check_in[key] for key in quiet}


def _timed(fleet: Live, link: Link, play: Callable[[], None]) -> Figures:
    fleet.service.idle(link.settling)
    spans = []
    for _ in range(link.rounds + 2):
        start = time.monotonic()
        play()
        spans.append((start, time.monotonic()))
        time.sleep(links.PAUSE)
    return links.of_rounds(fleet.lines.values(), spans)
