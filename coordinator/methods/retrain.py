"""`retrain`: start again from the base, without the removed data."""

from typing import get_args

from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.audit.utility import wreck_note
from coordinator.learning.base import clean_base
from coordinator.learning.rounds import NoQuorum, train_round
from coordinator.learning.schedule import training_paces
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.ledger import Draft
from protocol.statement import Scope


def _run(case: Case) -> Candidate:
    context, ledger, recipe = case.context, case.context.store.ledger, case.context.recipe
    job = f"retraining for {[request.number for request in case.requests]}"
    quorate = context.call_quorum()
    if not quorate and not case.cannot_wait and any(any(m.counts) for m in context.active()):
        raise NoQuorum("too few devices are online to retrain; start them and retry")
    draft = _resumed(case, job) or ledger.draft_from(clean_base(context))
    if quorate:
        _train(case, draft, job)
    rounds, notes = len(draft.commitments), []
    if rounds < recipe.rounds:
        notes.append(f"No quorum of devices was online, so {rounds or 'no'} round(s) ran.")
    base = ledger.draft_from(draft.base or ledger.base)
    if wrecked := wreck_note(context.answers(base), context.answers(draft)):
        draft, notes = base, [wrecked]
    settings = {"rounds": len(draft.commitments), "local_steps": recipe.local_steps}
    return Candidate(draft, dict(settings), notes)


def _resumed(case: Case, job: str) -> Draft | None:
    """The rounds from before a restart, unless a device in them has turned out compromised."""
    store = case.context.store
    distrusted = (s for r in store.requests.unfinished() if r.demand.compromised for s in r.sources)
    draft = store.ledger.resume(job)
    return draft if draft and draft.lineage.isdisjoint(distrusted) else None


def _train(case: Case, draft: Draft, job: str) -> None:
    context = case.context
    paces = training_paces(context.recipe, context.recipe.rounds)
    for done in range(len(draft.commitments), len(paces)):
        context.progress(f"round {done + 1} of {len(paces)}", done / len(paces))
        try:
            train_round(context, draft, paces[done])
        except NoQuorum:
            if case.cannot_wait:
                return
            raise
        context.store.ledger.save(draft, job)


RETRAIN = Method("retrain", Policy("exact", dict.fromkeys(get_args(Scope), (PROVENANCE,))), _run)
