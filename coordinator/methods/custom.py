"""A user's own method for removing devices. It is audited and escalated like Rescind's."""

import numpy as np

from coordinator.audit.decision import Policy
from coordinator.learning.anchor import Anchor
from coordinator.learning.rounds import train_round
from coordinator.learning.schedule import Pace
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.ledger import HOUSE, to_float
from coordinator.workbench import Unlearn, Workbench
from protocol.arrays import Floats
from protocol.errors import RescindError


def custom(name: str, unlearn: Unlearn) -> Method:
    def run(case: Case) -> Candidate:
        context, ledger = case.context, case.context.store.ledger
        draft = ledger.draft()
        before = draft.weights
        entry = np.sum([ledger.take_out(draft, m.pseudonym) for m in case.members], axis=0)
        anchor = Anchor(context, draft.encoder, before)

        def move_to(weights: Floats) -> None:
            if np.shape(weights) != before.shape:
                raise RescindError(f"it gave no vector of {len(before):,} weights")
            draft.book(HOUSE, np.asarray(weights, np.float32) - draft.weights)

        def gradient(weights: Floats) -> Floats:
            context.progress("working", 0)
            return anchor.gradient(np.asarray(weights, np.float32))

        def train(weights: Floats, rate: float, steps: int) -> Floats:
            move_to(weights)
            context.call_quorum()
            train_round(context, draft, Pace(float(rate), int(steps)))
            return draft.weights

        move_to(unlearn(Workbench(before.copy(), to_float(entry), gradient, train)))
        return Candidate(draft, notes=["This method is the operator's own, not one of Rescind's."])

    return Method(name, Policy("approximate", {"device": ("canaries", "utility")}), run)
