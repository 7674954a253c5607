"""`exact`: leave the data's statistics out, and solve again. That is all a retraining would do."""

import copy
from typing import get_args

from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.audit.utility import release_check, wreck_note
from coordinator.exact import collecting
from coordinator.learning.rounds import NoQuorum
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.ledger import Draft
from protocol.statement import Scope


def _run(case: Case) -> Candidate:
    return (_without_devices if case.members else _regrown)(case)


def _without_devices(case: Case) -> Candidate:
    """A device that withdrew only some rows counts the others again."""
    context, ledger = case.context, case.context.store.ledger
    filed = ledger.sheets(draft := ledger.draft())
    staying = [m for m in case.members if m.state == "active" and m.pseudonym in filed]
    context.fleet.roll_call([member.name for member in staying])
    counted = len(collecting.collect(context, draft, staying, context.patience))
    collecting.solve(context, draft)
    if (
        counted
        and release_check(*map(context.answers, (ledger.draft(), draft))).verdict == "failed"
    ):
        # Utility cannot refuse this method, so a withdrawal would be a way past the release check.
        draft, counted = ledger.draft(), 0
        collecting.solve(context, draft)
    return _candidate(draft, counted, len(staying))


def _regrown(case: Case) -> Candidate:
    """A class or own rows have shaped the forest, and with it every device's statistics."""
    context = case.context
    quorate = context.call_quorum()
    if not quorate and not case.cannot_wait and any(any(m.counts) for m in context.active()):
        raise NoQuorum("too few devices are online to count their rows again; start them and retry")
    base, members = collecting.fresh_draft(context), context.active()
    counted = len(collecting.collect(context, draft := copy.deepcopy(base), members))
    collecting.solve(context, draft)
    if note := wreck_note(context.answers(base), context.answers(draft)):
        return Candidate(base, {"devices_counted_again": 0}, [note])
    return _candidate(draft, counted, len(members))


def _candidate(draft: Draft, counted: int, wanted: int) -> Candidate:
    note = f"The other rows of {wanted - counted} device(s) are left out until the next training."
    return Candidate(draft, {"devices_counted_again": counted}, [note] * (counted < wanted))


EXACT = Method("exact", Policy("exact", dict.fromkeys(get_args(Scope), (PROVENANCE,))), _run)
