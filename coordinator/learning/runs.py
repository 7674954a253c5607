"""A training run: rounds that survive a crash, then a release if the model is no worse."""

import logging

from coordinator.audit.utility import release_check
from coordinator.exact import collecting
from coordinator.learning import releasing
from coordinator.learning.base import clean_base
from coordinator.learning.context import Context
from coordinator.learning.rounds import NoQuorum, train_round
from coordinator.learning.schedule import training_paces
from coordinator.state.ledger import Draft
from coordinator.state.records import Run
from coordinator.state.store import Store
from edge_sdk.verification import canary_z
from protocol.errors import RescindError, StorageFault
from protocol.model import Model

log = logging.getLogger("rescind.training")


def carry_out(context: Context, run: Run) -> None:
    store = context.store
    try:
        if not run.released:
            (_count if store.config.exact else _train)(context, run)
    except StorageFault:  # no fault of the run, which goes on from its last round
        raise
    except Exception as error:  # a run's failure must not end the service
        log.error(
            "run %d failed: %s",
            run.number,
            error,
            exc_info=not isinstance(error, RescindError),
            extra={"run": run.number},
        )
        run.state, run.note = "failed", str(error)
    if store.runs[run.number].released:
        _ship(context, run)
    with store.database.transaction():
        store.runs[run.number] = run
        store.ledger.discard_draft()


def _train(context: Context, run: Run) -> None:
    store, job = context.store, f"run {run.number}"
    ledger = store.ledger
    context.call_quorum()
    draft = ledger.resume(job)
    if draft is None:
        provisional = store.own_source not in ledger.base.lineage and not ledger.wear.rounds
        afresh = run.from_scratch or provisional
        draft = ledger.draft_from(clean_base(context)) if afresh else ledger.draft()
    done = len(draft.commitments)
    run.state, run.curve, run.note = "running", run.curve[:done], ""
    for pace in training_paces(context.recipe, run.rounds)[done:]:
        if _gives_way(store, run):
            return
        train_round(context, draft, pace)
        run.curve.append(round(context.answers(draft).macro_f1(), 2))
        with store.database.transaction():
            ledger.save(draft, job)
            store.runs[run.number] = run
    _release(store, run, draft)


def _count(context: Context, run: Run) -> None:
    """Statistics add up whoever is missing, so one device is a quorum."""
    store = context.store
    run.state, run.note = "running", ""
    store.runs[run.number] = run
    context.call_quorum()
    afresh = run.from_scratch or collecting.is_outgrown(context)
    draft = collecting.fresh_draft(context) if afresh else store.ledger.draft()
    if not collecting.collect(context, draft, context.active()):
        raise NoQuorum("no device sent its statistics; start `rescind-edge run` on them")
    collecting.solve(context, draft)
    run.curve = [round(context.answers(draft).macro_f1(), 2)]
    _release(store, run, draft)


def _gives_way(store: Store, run: Run) -> bool:
    """What a compromised device taught this run must never be released, so it starts again."""
    urgent = [r for r in store.waiting_requests() if r.demand.compromised]
    if urgent:
        run.state, run.curve = "queued", []
        run.note = f"it starts again after request {urgent[0].number}"
    return bool(urgent)


def _release(store: Store, run: Run, draft: Draft) -> None:
    model = releasing.successor(store, draft, store.model.classes)
    judged = model.classes.masking(store.excluded_classes())
    before = releasing.validation_answers(store, store.model, judged)
    check = release_check(before, releasing.validation_answers(store, model, judged))
    # A model that calls all flows alike, as after a restore without rows, is no standard.
    if check.verdict == "failed" and len(set(before.predicted)) > 1:
        run.state, run.note = "rejected", check.summary
        return
    with store.database.transaction():
        if _gives_way(store, run):
            return
        releasing.release(store, draft, model, f"training run {run.number}", undoable=True)
        if not store.config.exact:
            _record_peaks(store, model, draft)
        run.released, run.note = True, f"model {model.version}"
        store.runs[run.number] = run


def _ship(context: Context, run: Run) -> None:
    """Whoever hears that the run is published may use its model, here or on a device."""
    context.store.write_files()
    context.fleet.announce(wait=True)
    run.state = "published"
    log.info("run %d published %s", run.number, run.note, extra={"run": run.number})


def _record_peaks(store: Store, model: Model, draft: Draft) -> None:
    for member in store.members.values():
        if member.state == "active" and member.source in draft.lineage:
            z = canary_z(model, member.canaries[-1], model.classes.live)
            member.peak_z = max(member.peak_z, z)
            store.members[member.name] = member
