"""Keep the rest of a model whole while an approximate removal changes it, and afterwards."""

import numpy as np

from coordinator.store.ledger import Draft
from coordinator.training.environment import Environment, NoQuorum
from coordinator.training.fedavg import train_round
from coordinator.training.learning_rates import LocalTraining
from protocol.arrays import Floats, one_hot, softmax
from protocol.model.encoder import Encoder

SCHEDULE = (LocalTraining(4e-3, steps=70), LocalTraining(7e-4, steps=70))
TRUE_LABEL_SHARE = 0.1
_BATCHES = 2


class Anchor:
    """Holds a model's outputs on the seed rows still."""

    def __init__(self, env: Environment, encoder: Encoder, weights: Floats) -> None:
        self._engine, self._random = env.engine, env.random
        self._rows = rows = env.seed_rows(encoder)
        remembered = softmax(env.engine.predict(weights, rows.inputs)[0])
        truth = one_hot(rows.labels, env.classes)
        self._targets = (1 - TRUE_LABEL_SHARE) * remembered + TRUE_LABEL_SHARE * truth

    def gradient(self, weights: Floats) -> Floats:
        draws = self._rows.draw(self._random, _BATCHES, self._engine.graphs.batch, tilt=0.5)
        offsets = np.zeros_like(self._targets[draws[0]])
        gradients = [
            self._engine.gradient(weights, self._rows.inputs[rows], self._targets[rows], offsets)
            for rows in draws
        ]
        return np.asarray(np.mean(gradients, axis=0))


def recover(env: Environment, draft: Draft, subjects: list[str]) -> int:
    """A few gentle rounds on the remaining devices, if a quorum is there. Returns how many.

    A device that withdrew only some rows sits them out: what it kept may be poison that those
    rows were hiding.
    """
    if not env.call_quorum():
        return 0
    fastest = env.recipe.learning_rate
    for done, local in enumerate(SCHEDULE):
        env.progress("recovery rounds", done / len(SCHEDULE))
        try:
            train_round(
                env,
                draft,
                LocalTraining(min(local.learning_rate, fastest), local.steps),
                benched=subjects,
            )
        except NoQuorum:
            return done
    return len(SCHEDULE)


def recovery_notes(rounds: int) -> list[str]:
    if rounds == len(SCHEDULE):
        return []
    return [f"No quorum of devices was online, so {rounds} of {len(SCHEDULE)} recovery rounds ran."]
