"""Keep the rest of a model whole while an approximate removal changes it, and afterwards."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from coordinator.store.ledger import Draft
from coordinator.store.records import Recipe
from coordinator.training.environment import Environment, NoQuorum
from coordinator.training.fedavg import retire_forgotten, train_round
from coordinator.training.learning_rates import LocalTraining, cosine
from coordinator.unlearning.judging import loss_at_sites, stands_for_fleet
from coordinator.unlearning.method import Candidate, Job, call_fleet
from protocol.arrays import Floats, one_hot, softmax
from protocol.errors import Unmet
from protocol.model.encoder import Encoder

SCHEDULE = (LocalTraining(4e-3, steps=70), LocalTraining(7e-4, steps=70))
GRADIENT_SCHEDULE = tuple(LocalTraining(rate, 10, gradient=True) for rate in cosine(1e-3, 4))
_SLIGHT = 1.0  # points of macro-F1
TRUE_LABEL_SHARE = 0.1
_BATCHES = 2


class BeyondRepair(Unmet):
    """To recover would cost nearly as much as to retrain, which is exact."""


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


def _has_had_gradient_rounds(recipe: Recipe, draft: Draft) -> bool:
    averaging = recipe.rounds - recipe.gradient_rounds
    return recipe.gradient_rounds > 0 and draft.drift.rounds > averaging


def recovery_schedule(env: Environment, draft: Draft) -> Sequence[LocalTraining]:
    """Local steps mend most, and gradient rounds bring rare classes back. Where sites differ,
    local steps would undo what gradient rounds have fitted.
    """
    recipe = env.recipe
    local = [replace(r, learning_rate=min(r.learning_rate, recipe.learning_rate)) for r in SCHEDULE]
    if not _has_had_gradient_rounds(recipe, draft):
        return local
    if stands_for_fleet(env):
        return [*local, *GRADIENT_SCHEDULE]
    # The anchor holds only traffic like the coordinator's own. Other sites' must be learned again.
    if (loss := loss_at_sites(env, draft)) is None or loss >= _SLIGHT:
        raise BeyondRepair("the sites would have to teach it again, which takes a retraining")
    return GRADIENT_SCHEDULE


def recover(job: Job, env: Environment, candidate: Candidate) -> None:
    """A few rounds on the remaining devices, which have just answered a roll call.

    A device that withdrew only some rows sits them out: what it kept may be poison that those
    rows were hiding.
    """
    draft, done = candidate.draft, 0
    retire_forgotten(env, draft)
    schedule = recovery_schedule(env, draft) if env.has_quorum() else []
    with suppress(NoQuorum):
        for local in schedule:
            env.progress("recovery rounds", done / len(schedule))
            train_round(env, draft, local, benched=[device.name for device in job.devices])
            done += 1
    candidate.settings["recovery_rounds"] = done
    if not done or done < len(schedule):
        call_fleet(job, env)
        ran = f"{done} of {len(schedule)}" if done else "no"
        candidate.notes.append(f"No quorum of devices was online, so {ran} recovery rounds ran.")
        candidate.needs_training = _has_had_gradient_rounds(env.recipe, draft)
