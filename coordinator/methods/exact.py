"""`exact`: leave the data's statistics out, and solve again. That is all a retraining would do."""

from typing import get_args

from coordinator.audit.utility import release_check
from coordinator.exact import collecting
from coordinator.learning.metrics import Answers
from coordinator.learning.rounds import NoQuorum
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.ledger import Draft
from protocol.statement import Scope


def _run(case: Case) -> Candidate:
    draft, counted, wanted = (_without_devices if case.members else _regrown)(case)
    note = f"The other rows of {wanted - counted} device(s) are left out until the next training."
    return Candidate(draft, {"devices_counted_again": counted}, [note] * (counted < wanted))


def _without_devices(case: Case) -> tuple[Draft, int, int]:
    """A device that withdrew only some rows counts the others again."""
    context, ledger = case.context, case.context.store.ledger
    filed = ledger.sheets(draft := ledger.draft())
    staying = [m for m in case.members if m.state == "active" and m.pseudonym in filed]
    context.fleet.roll_call([member.name for member in staying])
    counted = len(collecting.collect(context, draft, staying))
    collecting.solve(context, draft)
    if counted and _is_worse(case, draft):
        # Utility cannot refuse this method, so a withdrawal would be a way past the release check.
        draft, counted = ledger.draft(), 0
        collecting.solve(context, draft)
    return draft, counted, len(staying)


def _regrown(case: Case) -> tuple[Draft, int, int]:
    """A class or own rows have shaped the forest, and with it every device's statistics."""
    context = case.context
    quorate = context.call_quorum()
    if not quorate and not case.cannot_wait and any(any(m.counts) for m in context.active()):
        raise NoQuorum("too few devices are online to count their rows again; start them and retry")
    draft, members = collecting.fresh_draft(context), context.active()
    counted = len(collecting.collect(context, draft, members))
    collecting.solve(context, draft)
    return draft, counted, len(members)


def _is_worse(case: Case, draft: Draft) -> bool:
    rows = case.context.validation_rows(draft.encoder)
    before, after = (
        Answers.of(case.context.engine, weights, rows, case.before.classes)
        for weights in (case.before.weights, draft.weights)
    )
    return release_check(before, after).verdict == "failed"


EXACT = Method("exact", "exact", dict.fromkeys(get_args(Scope), ("provenance",)), _run)
