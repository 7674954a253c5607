"""`exact`: leave the data's statistics out, and solve again. That is all a retraining would do."""

from coordinator.exact import collecting
from coordinator.learning.rounds import NoQuorum
from coordinator.removal.case import Candidate, Case, Method


def _run(case: Case) -> Candidate:
    context = case.context
    if case.forget_class is None:
        draft = context.store.ledger.draft()
        filed = context.store.ledger.sheets(draft)
        # A device that withdrew only some rows counts the others again.
        wanted = [m for m in case.members if m.state == "active" and m.pseudonym in filed]
        context.fleet.roll_call([member.name for member in wanted])
    else:
        # The class has shaped the forest, and with it every device's statistics.
        if not context.call_quorum() and any(any(m.counts) for m in context.active()):
            raise NoQuorum("too few devices are online to count their rows again; start them")
        draft, wanted = collecting.fresh_draft(context), context.active()
    current = {member.name for member in collecting.collect(context, draft, wanted)}
    collecting.solve(context, draft)
    missing = sum(member.name not in current for member in wanted)
    note = f"The other rows of {missing} absent device(s) are left out until the next training."
    return Candidate(draft, {"devices_counted_again": len(current)}, [note] * bool(missing))


EXACT = Method("exact", "exact", dict.fromkeys(("device", "rows", "class"), ("provenance",)), _run)
