"""`discard`: data that never trained the model needs only to be deleted."""

from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.removal.case import Candidate, Case, Method


def _obstacle(case: Case) -> str | None:
    return (
        "the data has trained the model"
        if case.sources & case.context.store.ledger.lineage
        else None
    )


def _run(case: Case) -> Candidate:
    note = "The data never took part in training, so the weights are unchanged."
    return Candidate(case.context.store.ledger.draft(), notes=[note])


DISCARD = Method(
    "discard",
    Policy("exact", dict.fromkeys(("device", "rows", "class"), (PROVENANCE,))),
    _run,
    _obstacle,
)
