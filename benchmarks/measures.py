"""Figures that several suites take of a model or of a removal."""

import time
from collections.abc import Callable, Collection

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.workspace import Figures, Workspace
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import Request
from coordinator.training.metrics import predictions_on
from coordinator.unlearning.arfu.lira import shadow_models
from coordinator.unlearning.arfu.profiles import CALIBRATED
from edge_sdk.common.learning.membership import Attack
from protocol.model.manifest import Model


def quality(space: Workspace, model: Model, gone: Collection[str] = ()) -> Figures:
    """On the test rows, less those of sites that are gone."""
    answers = predictions_on(model, space.test_without(gone)).among(model.classes.live)
    rare = answers.among([model.classes.names.index(name) for name in space.dataset.rare])
    return {
        "macro_f1": answers.macro_f1(),
        "false_alarms": answers.false_alarms(),
    } | ({"rare_recall": rare.accuracy()} if len(rare.labels) else {})


def removal(space: Workspace, fleet: Simulator, method: str, ask: Callable[[], Request]) -> Figures:
    return cost(fleet, method, ask) | quality(space, fleet.model)


def cost(fleet: Simulator, method: str, ask: Callable[[], Request]) -> Figures:
    """From the request until every device holds the new model.

    Seconds are processor time, of the coordinator and all devices together.
    """
    started, carried = time.process_time(), fleet.broker.bytes_carried
    steps, request = fleet.service.dispatcher.device_steps, ask()
    figures = {
        "seconds": time.process_time() - started,
        "megabytes": (fleet.broker.bytes_carried - carried) / 1e6,
        "device_steps": fleet.service.dispatcher.device_steps - steps,
        "by_method": 100 * bool(request.removal and request.removal.method == method),
        "shown": 100 * bool(request.removal and request.removal.forgetting_shown),
    }
    # The checks of the method itself, also where it was refused and another took over.
    attempts = [attempt.checks for attempt in request.attempts if attempt.method == method]
    for check in attempts[0] if attempts else request.removal.checks if request.removal else []:
        figures[f"{check.name} passed"] = 100 * (check.verdict == "passed")
        figures |= {f"{check.name}/{key}": value for key, value in check.figures.items()}
    return figures


def membership_attack(space: Workspace, fleet: Simulator, name: str) -> Callable[[Model], float]:
    """LiRA's advantage, as |AUC - 50|, at telling a device's training rows from test rows."""
    before, env = fleet.model, fleet.service.env
    members = fleet.devices[name].rows.examples(before.encoder)
    others = OwnRows.of(space.split.test, before.classes.names).examples(before.encoder)
    others = others[np.random.default_rng(space.seed).permutation(len(others))]
    sent = shadow_models(env, CALIBRATED.shadows)
    shadows = [shadow.decode(before.graphs.parameters) for shadow in sent]
    attack = Attack(env.engine, shadows, members, others)
    return lambda model: abs(100 * attack.auc(model.weights)[0] - 50)
