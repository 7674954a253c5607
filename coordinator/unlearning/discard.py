"""`discard`: data to which the model owes nothing needs only to be deleted."""

from coordinator.audit.decision import PROVENANCE, Policy
from coordinator.training.environment import Environment
from coordinator.unlearning.method import Candidate, Job, Method


def _obstacle(job: Job, env: Environment) -> str | None:
    return "the data has trained the model" if job.sources & env.ledger.lineage else None


def _run(job: Job, env: Environment) -> Candidate:
    note = "The model owed nothing to the data, so the weights are unchanged."
    return Candidate(env.ledger.draft(), notes=[note])


DISCARD = Method(
    "discard",
    "The model owed nothing to the data, so there was nothing to undo.",
    Policy("exact", dict.fromkeys(("device", "rows", "class"), (PROVENANCE,))),
    _run,
    _obstacle,
    default_for=("operator", "withdrawal"),
)
