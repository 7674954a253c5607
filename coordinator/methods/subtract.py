"""`subtract`: take a device's ledger entry out in slices, while the seed rows anchor the rest.

Skewed devices' updates cancel each other, so an entry is large beside its effect, and taking
it out at once wrecks the model. No device has to be online.
"""

import numpy as np

from coordinator.audit.decision import Policy
from coordinator.learning.anchor import TRUE_LABEL_SHARE, Anchor
from coordinator.learning.context import Context
from coordinator.learning.recovery import recover, recovery_notes
from coordinator.learning.schedule import cosine
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.ledger import HOUSE, Draft, to_float
from edge_sdk.training import Optimiser
from protocol.arrays import Floats
from protocol.statement import Scope

SLICES = 300
SETTLING_STEPS = 300
LEARNING_RATE = 2e-3


def _run(case: Case) -> Candidate:
    context, ledger = case.context, case.context.store.ledger
    draft = ledger.draft()
    rate = min(LEARNING_RATE, context.recipe.learning_rate)
    entries = np.sum([ledger.take_out(draft, m.pseudonym) for m in case.members], axis=0)
    if not entries.any():
        note = "An earlier request had closed its ledger entry, so the weights are unchanged."
        return Candidate(draft, notes=[note])
    draft.book(HOUSE, _anchor(context, draft, to_float(entries), rate))
    rounds = recover(context, draft, [member.name for member in case.members])
    settings = {
        "slices": SLICES,
        "settling_steps": SETTLING_STEPS,
        "learning_rate": rate,
        "true_label_share": TRUE_LABEL_SHARE,
        "recovery_rounds": rounds,
    }
    return Candidate(draft, dict(settings), recovery_notes(rounds))


def _anchor(context: Context, draft: Draft, entry: Floats, peak: float) -> Floats:
    """The edit that keeps the seed rows' outputs still while `entry` leaves the weights."""
    without = draft.weights
    anchor = Anchor(context, draft.encoder, without + entry)
    rates = [peak] * SLICES + cosine(peak, SETTLING_STEPS)
    edit, optimiser = np.zeros_like(entry), Optimiser(context.engine.graphs)
    for step, rate in enumerate(rates, 1):
        weights = without + max(0.0, 1 - step / SLICES) * entry + edit
        edit -= optimiser.descent(anchor.gradient(weights), rate)
        context.progress("taking the entry out", step / len(rates))
    return edit


_REQUIRED: dict[Scope, tuple[str, ...]] = dict.fromkeys(("device", "rows"), ("canaries", "utility"))

SUBTRACT = Method("subtract", Policy("approximate", _REQUIRED, accepts_no_trace=True), _run)
