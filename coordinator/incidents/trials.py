"""Try a removal: the model without some devices, judged by the sites, and deployed nowhere."""

import logging
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from coordinator import site_reports
from coordinator.models import family_of
from coordinator.requests.pipeline import job_for
from coordinator.site_reports import SiteReport
from coordinator.store.errands import Trial
from coordinator.store.folder import Store
from coordinator.store.records import Request, now, sources_of
from coordinator.training.calibration import calibrated
from coordinator.training.environment import Environment
from coordinator.training.sites import ask_sites, briefly
from coordinator.unlearning import registry
from coordinator.unlearning.registry import Methods
from coordinator.unlearning.retrain import RETRAIN
from edge_sdk.common.learning.inference import verdicts
from protocol.errors import InvalidInput, RescindError, StorageFault, Unmet, WrongState
from protocol.model.encoder import Flows
from protocol.model.manifest import Unreleased
from protocol.receipts.statement import DeletionRequest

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


def plan(store: Store, methods: Methods, names: Sequence[str], method: str) -> Trial:
    if not names or isinstance(names, str):
        raise InvalidInput("name a list of devices to try the model without")
    for member in map(store.member, names):
        if member.state != "active":
            raise WrongState(f"{member.name} is {member.state}, so there is nothing to try")
    usual = registry.plan(methods, family_of(store.network).books, "device", method)
    if not (quick := [name for name in usual if name != RETRAIN.name]) or method == RETRAIN.name:
        raise InvalidInput("a trial cannot retrain; `pause`, then `train --from-scratch --hold`")
    return Trial(list(dict.fromkeys(names)), quick)


def carry_out(store: Store, env: Environment, methods: Methods, trial: Trial) -> None:
    """As the first able method would meet the request, unaudited. It writes only to `trial`."""
    members = list(map(store.member, trial.devices))
    try:
        if any(member.state != "active" for member in members):
            raise WrongState("a device has left meanwhile")
        asked = DeletionRequest(0, "device", [member.pseudonym for member in members], now(), b"")
        job = job_for(store, [Request(asked, trial.devices, sources_of(members), trial.plan)])
        with env.supposing_gone(trial.devices):
            env.call_quorum()
            known = (methods[name] for name in trial.plan if name in methods)
            if not (method := next((m for m in known if not m.obstacle(job, env)), None)):
                raise Unmet("no quick method can serve it")
            preview = partial(env.preview, method.run(job, env).draft)
            model = calibrated(store, env, preview, briefly(env))
            trial.scores = ask_sites(env, model, briefly(env))
        trial.method, trial.model = method.name, model.description
        trial.parts = list(model.parts.values())
    except StorageFault:
        raise
    except Exception as error:  # no method may end the service
        if not isinstance(error, RescindError):
            log.exception("a trial broke down")
        trial.failure = str(error) or type(error).__name__


def report(store: Store, trial: Trial, sample: tuple[Flows, list[int]] | None) -> TrialReport:
    if trial.model is None:
        raise Unmet(f"the trial failed, and nothing has changed: {trial.failure}")
    served, answers = store.model, []
    if sample:
        (flows, lines), tried = sample, Unreleased.assemble(trial.model, trial.parts)
        names = ([m.classes.names[i] for i in verdicts(m, flows)] for m in (served, tried))
        answers = list(map(Answer, lines, *names))
    sites = site_reports.compared(trial.scores, served.classes)
    return TrialReport(trial.devices, trial.method, str(served.version), answers, sites)
