"""`subtract`: take a device's ledger entry out in slices, while the seed rows anchor the rest.

Skewed devices' updates cancel each other, so an entry is large beside its effect, and taking
it out at once wrecks the model. The device need not be online, but a quorum of the rest must.
"""

import numpy as np

from coordinator.audit.decision import Policy
from coordinator.store.ledger import HOUSE, Draft, Drift, to_float
from coordinator.training.environment import Environment
from coordinator.training.learning_rates import cosine
from coordinator.unlearning.method import Candidate, Job, Method, call_fleet, note_left_out
from coordinator.unlearning.repair import TRUE_LABEL_SHARE, Anchor, recover
from edge_sdk.common.learning.training import Optimiser
from protocol.arrays import Floats
from protocol.receipts.statement import Scope

SLICES = 300
SETTLING_STEPS = 300
LEARNING_RATE = 2e-3
HORIZON = Drift(rounds=240, removals=15)  # up to which the `removal` benchmark found it reliable


def retraining_advice(drift: Drift) -> str:
    if drift.rounds <= HORIZON.rounds and drift.removals < HORIZON.removals:
        return ""
    return (
        f"Retraining is advised: after {drift.rounds} rounds and {drift.removals} quick removals, "
        "the next removal may fail its audit and take long. Run `rescind train --from-scratch`."
    )


def _run(job: Job, env: Environment) -> Candidate:
    draft = env.ledger.draft()
    rate = min(LEARNING_RATE, env.recipe.learning_rate)
    entries = np.sum([env.ledger.take_out(draft, d.pseudonym) for d in job.devices], axis=0)
    if not entries.any():
        note = "An earlier request had closed its ledger entry, so the weights are unchanged."
        return Candidate(draft, notes=[note])
    call_fleet(job, env)
    note_left_out(env, draft, job.devices)
    draft.book(HOUSE, _anchor(env, draft, to_float(entries), rate))
    settings = {
        "slices": SLICES,
        "settling_steps": SETTLING_STEPS,
        "learning_rate": rate,
        "true_label_share": TRUE_LABEL_SHARE,
    }
    recover(job, env, candidate := Candidate(draft, dict(settings)))
    return candidate


def _anchor(env: Environment, draft: Draft, entry: Floats, peak: float) -> Floats:
    """The edit that keeps the seed rows' outputs still while `entry` leaves the weights."""
    without = draft.weights
    anchor = Anchor(env, draft.encoder, without + entry)
    rates = [peak] * SLICES + cosine(peak, SETTLING_STEPS)
    edit, optimiser = np.zeros_like(entry), Optimiser(env.engine.graphs)
    for step, rate in enumerate(rates, 1):
        weights = without + max(0.0, 1 - step / SLICES) * entry + edit
        edit -= optimiser.descent(anchor.gradient(weights), rate)
        env.progress("taking the entry out", step / len(rates))
    return edit


_REQUIRED: dict[Scope, tuple[str, ...]] = dict.fromkeys(("device", "rows"), ("canaries", "utility"))

SUBTRACT = Method(
    "subtract",
    "All that the device had added to the model was taken out, without its help.",
    Policy("approximate", _REQUIRED, accepts_no_trace=True),
    _run,
    default_for=("operator", "withdrawal"),
)
