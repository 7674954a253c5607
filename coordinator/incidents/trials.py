"""Try a removal: the model without some data, judged by the sites, and deployed nowhere."""

import logging
from dataclasses import replace
from functools import partial

from msgspec import Struct

from coordinator.audit import kept
from coordinator.requests import erasure, own_rows
from coordinator.requests.pipeline import job_for
from coordinator.status import site_reports
from coordinator.status.site_reports import SiteReport
from coordinator.store.folder import Store
from coordinator.store.own_rows import CHECKS
from coordinator.store.queries import Trial
from coordinator.store.records import Request, class_source, now, own_source, sources_of
from coordinator.training.calibration import calibrated
from coordinator.training.environment import Environment, Supposition
from coordinator.training.sites import ask_sites, briefly
from coordinator.unlearning.registry import Methods
from coordinator.unlearning.repair import BeyondRepair
from coordinator.unlearning.retrain import RETRAIN
from edge_sdk.common.learning.inference import verdicts
from protocol.errors import InvalidInput, RescindError, StorageFault, Unmet, WrongState
from protocol.model.encoder import Flows
from protocol.model.manifest import Unreleased
from protocol.receipts.statement import DeletionRequest, Scope

log = logging.getLogger("rescind.trials")


class Answer(Struct, frozen=True):
    line: int
    before: str
    after: str


class TrialReport(Struct, frozen=True):
    devices: list[str]
    method: str
    model: str  # the version in service, which stays
    flows: list[Answer]
    sites: list[SiteReport]  # with the tried model as the candidate
    kept_attacks: str = ""  # how many of them it catches, in words


def plan(store: Store, request: Request) -> Trial:
    """From the request as a dry run has received it."""
    if not (quick := [name for name in request.plan if name != RETRAIN.name]):
        raise InvalidInput(
            "a trial starts with a quick method; `pause`, then `train --from-scratch --hold`"
        )
    label, order = store.label_of(request), request.order
    if order:
        named = erasure.covered(store, request.asked.subjects) if request.asked.subjects else []
        return Trial([member.name for member in named], quick, order=order)
    return Trial(request.subjects if label is None else [], quick, label)


def carry_out(store: Store, env: Environment, methods: Methods, trial: Trial) -> None:
    """As the first able method would meet the request, unaudited. It writes only to `trial`."""
    try:
        request, supposition = _supposed(store, env, trial)
        job = replace(job_for(store, [request]), is_trial=True)
        with env.supposing(supposition):
            env.call_quorum()
            known = (methods[name] for name in request.plan if name in methods)
            if not (method := next((m for m in known if not m.obstacle(job, env)), None)):
                raise Unmet("no quick method can serve it")
            try:
                candidate = method.run(job, env)
            except BeyondRepair:
                method, candidate = RETRAIN, RETRAIN.run(job, env)
            model = calibrated(store, env, partial(env.preview, candidate.draft), briefly(env))
        with env.supposing(Supposition(supposition.gone)):  # the class's rows are judged too
            trial.scores = ask_sites(env, model, briefly(env))
        trial.method, trial.model = method.name, model.description
        trial.parts = list(model.parts.values())
    except StorageFault:
        raise
    except Exception as error:  # no method may end the service
        if not isinstance(error, RescindError):
            log.exception("a trial broke down")
        trial.failure = str(error) or type(error).__name__


def _supposed(store: Store, env: Environment, trial: Trial) -> tuple[Request, Supposition]:
    def request(scope: Scope, subjects: list[str], sources: list[str]) -> Request:
        return Request(DeletionRequest(0, scope, [], now(), b""), subjects, sources, trial.plan)

    members = list(map(store.member, trial.devices))
    if any(member.state != "active" for member in members):
        raise WrongState("a device has left meanwhile")
    if (label := trial.label) is not None:
        asked = request("class", [store.model.classes.names[label]], [class_source(label)])
        return asked, Supposition(label=label)
    if not (order := trial.order):
        return request("device", trial.devices, sources_of(members)), Supposition(trial.devices)
    found = erasure.count_at_sites(env, order, trial.devices or [d.name for d in env.active()])
    affected = [name for name, each in found.items() if each.flows]
    sources = sources_of(list(map(store.member, affected)))
    with store.database.transaction(rehearsal=True):
        if not trial.devices and own_rows.erase(store, order).flows:
            sources += map(own_source, range(store.own_rows.generation))
        seed_rows = store.own_rows["seed"]
    return request("rows", affected, sources), Supposition(order=order, seed_rows=seed_rows)


def report(store: Store, trial: Trial, sample: tuple[Flows, list[int]] | None) -> TrialReport:
    if trial.model is None:
        raise Unmet(f"the trial failed, and nothing has changed: {trial.failure}")
    served, tried, answers = store.model, Unreleased.assemble(trial.model, trial.parts), []
    if sample:
        flows, lines = sample
        names = ([m.classes.names[i] for i in verdicts(m, flows)] for m in (served, tried))
        answers = list(map(Answer, lines, *names))
    sites = site_reports.compared(trial.scores, served.classes)
    checks = kept.compare(store.own_rows[CHECKS], served, tried).in_words()
    return TrialReport(trial.devices, trial.method, str(served.version), answers, sites, checks)
