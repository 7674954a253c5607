"""`retrain`: start again from the base, without the removed data."""

from typing import get_args

from coordinator.learning.base import clean_base
from coordinator.learning.rounds import NoQuorum, train_round
from coordinator.learning.schedule import training_paces
from coordinator.removal.case import Candidate, Case, Method
from protocol.statement import Scope


def _run(case: Case) -> Candidate:
    context, ledger, recipe = case.context, case.context.store.ledger, case.context.recipe
    job = f"retraining for {[request.number for request in case.requests]}"
    quorate = context.call_quorum()
    if not quorate and not case.cannot_wait and any(any(m.counts) for m in context.active()):
        raise NoQuorum("too few devices are online to retrain; start them and retry")
    draft = ledger.resume(job) or ledger.draft_from(clean_base(context))
    paces = training_paces(recipe, recipe.rounds) if quorate else []
    for done in range(len(draft.commitments), len(paces)):
        context.progress(f"round {done + 1} of {len(paces)}", done / len(paces))
        train_round(context, draft, paces[done])
        ledger.save(draft, job)
    notes = [] if quorate else ["No quorum of devices was online, so no round was run."]
    return Candidate(
        draft, {"rounds": len(draft.commitments), "local_steps": recipe.local_steps}, notes
    )


RETRAIN = Method("retrain", "exact", dict.fromkeys(get_args(Scope), ("provenance",)), _run)
