"""A user's own method for removing devices. It is audited and escalated like Rescind's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from coordinator.audit.decision import Policy
from coordinator.store.ledger import HOUSE, to_float
from coordinator.training.environment import Environment
from coordinator.training.fedavg import train_round
from coordinator.training.learning_rates import LocalTraining
from coordinator.unlearning.method import Candidate, Job, Method
from coordinator.unlearning.repair import Anchor
from protocol.arrays import Floats
from protocol.errors import Unmet


@dataclass(frozen=True)
class Workbench:
    """All vectors are flat float32 weights. A method returns those of the model to be audited.

    `gradient(weights)` is that of a loss which holds the model's answers on the coordinator's
    rows still. `train(weights, rate, steps)` is one federated round on the remaining devices.
    """

    weights: Floats  # of the model in service
    entry: Floats  # all that the leaving devices have added to them
    gradient: Callable[[Floats], Floats]
    train: Callable[[Floats, float, int], Floats]


Unlearn = Callable[[Workbench], Floats]


def custom(name: str, unlearn: Unlearn) -> Method:
    def run(job: Job, env: Environment) -> Candidate:
        draft = env.ledger.draft()
        before = draft.weights
        entry = np.sum([env.ledger.take_out(draft, d.pseudonym) for d in job.devices], axis=0)
        anchor = Anchor(env, draft.encoder, before)

        def move_to(weights: Floats) -> None:
            if np.shape(weights) != before.shape:
                raise Unmet(f"it gave no vector of {len(before):,} weights")
            draft.book(HOUSE, np.asarray(weights, np.float32) - draft.weights)

        def gradient(weights: Floats) -> Floats:
            env.progress("working", 0)
            return anchor.gradient(np.asarray(weights, np.float32))

        def train(weights: Floats, rate: float, steps: int) -> Floats:
            move_to(weights)
            env.call_quorum()
            train_round(env, draft, LocalTraining(float(rate), int(steps)))
            return draft.weights

        move_to(unlearn(Workbench(before.copy(), to_float(entry), gradient, train)))
        return Candidate(draft, notes=["This method is the operator's own, not one of Rescind's."])

    return Method(name, "", Policy("approximate", {"device": ("canaries", "utility")}), run)
