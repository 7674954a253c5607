"""Put a run's model in service, at once or after the operator has seen it."""

from coordinator.incidents.notices import remember_counts
from coordinator.models import family_of
from coordinator.service.amendments import while_idle
from coordinator.store.folder import Store
from coordinator.store.ledger import Draft
from coordinator.store.records import Held, ModelSpec, Run
from coordinator.store.scores import HELD, LATEST, SiteCells
from coordinator.training import release
from coordinator.unlearning import registry
from edge_sdk.common.verification import canary_z
from protocol.errors import WrongState
from protocol.model.manifest import Model


def job_name(run: Run) -> str:
    """Under which the ledger keeps its draft."""
    return f"run {run.number}"


def publish(
    store: Store, run: Run, draft: Draft, spec: ModelSpec | None, scores: SiteCells
) -> Model:
    """A switch cannot be rolled back, since the earlier graphs are not kept."""
    model = release.successor(store, draft, store.model.classes, spec)
    cause = f"training run {run.number}" + (f", a switch to {spec.network}" if spec else "")
    with store.database.transaction():
        earlier = family_of(store.network)
        release.put_in_service(store, draft, model, cause, undoable=spec is None)
        store.scores[model.version], store.owes_training = scores, False
        if spec:
            store.adopt(spec)
        if type(family_of(store.network)) is not type(earlier):
            _plan_requests_anew(store)
        store.objections = {}
        remember_counts(store)
        _record_peaks(store, model, draft, afresh=spec is not None)
    return model


def hold(store: Store, run: Run, draft: Draft, spec: ModelSpec | None, scores: SiteCells) -> None:
    with store.database.transaction():
        store.ledger.save(draft, job_name(run))
        store.held = Held(run.number, spec)
        store.scores[HELD] = scores
        del store.scores[LATEST]


def promote(store: Store) -> None:
    with while_idle(store):
        held = _held(store)
        run, scores = store.runs[held.run], {n: s.cells for n, s in store.scores[HELD].items()}
        if (draft := store.ledger.resume(job_name(run))) is None:
            raise store.database.damaged(f"the model of run {run.number} is missing")
        model = publish(store, run, draft, held.spec, scores)
        run.state, run.released = "published", True
        run.note = f"model {model.version}, promoted by the operator. {run.note}".strip()
        store.runs[run.number] = run


def discard(store: Store) -> Run:
    with store.database.transaction():
        number = _held(store).run
        store.end_hold("discarded", "by the operator")
    store.database.scrub()
    return store.runs[number]


def _held(store: Store) -> Held:
    if store.held is None:
        last = store.runs.get(store.runs.next_number() - 1)
        fate = f": run {last.number} is {last.state} ({last.note})" if last and last.note else ""
        raise WrongState(f"no model is held{fate}; `rescind train --hold` makes one")
    return store.held


def _plan_requests_anew(store: Store) -> None:
    family = family_of(store.network)
    for request in (request for request in store.requests.unfinished() if not request.removal):
        request.plan = registry.plan_anew(registry.METHODS, family, request)
        store.requests[request.number] = request


def _record_peaks(store: Store, model: Model, draft: Draft, *, afresh: bool) -> None:
    learns = family_of(store.network).learns_canaries
    for member in store.members.values() if learns or afresh else []:
        peak = 0.0 if afresh else member.peak_z
        if learns and member.state == "active" and member.source in draft.lineage:
            peak = max(peak, canary_z(model, member.canaries[-1], model.classes.live))
        if peak != member.peak_z:
            member.peak_z = peak
            store.members[member.name] = member
