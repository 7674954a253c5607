"""What each round of a run is, and at which learning rate."""

import math
from dataclasses import dataclass

from coordinator.store.records import Recipe

_FLOOR = 0.03
_GRADIENT_RATE, _GRADIENT_BATCHES = 8e-3, 10


@dataclass(frozen=True)
class LocalTraining:
    """What each participant does in one round."""

    learning_rate: float
    steps: int
    gradient: bool = False  # it only measures that many batches, and the coordinator steps


def training_schedule(recipe: Recipe, rounds: int, earlier: int = 0) -> list[LocalTraining]:
    """For weights that have had `earlier` rounds since the base.

    Local steps find features quickly, but stall where sites differ. So they come first, and a
    short run on a trained model has none.
    """
    missing = recipe.rounds - recipe.gradient_rounds - earlier
    local = max(rounds - recipe.gradient_rounds, min(rounds, missing), 0)
    steps = [LocalTraining(r, recipe.local_steps) for r in _decay(recipe.learning_rate, local)]
    return steps + gradient_schedule(recipe, rounds - local)


def gradient_schedule(recipe: Recipe, rounds: int) -> list[LocalTraining]:
    """Few rounds start lower, or they could not settle."""
    peak = _GRADIENT_RATE * math.sqrt(rounds / max(recipe.gradient_rounds, 1))
    return [LocalTraining(rate, _GRADIENT_BATCHES, True) for rate in _decay(peak, rounds)]


def _decay(peak: float, rounds: int) -> list[float]:
    """A single round is the last of two, since one at the full rate ends badly."""
    return cosine(peak, 2)[1:] if rounds == 1 else cosine(peak, rounds)


def cosine(peak: float, length: int) -> list[float]:
    waves = ((1 + math.cos(math.pi * step / length)) / 2 for step in range(length))
    return [peak * (_FLOOR + (1 - _FLOOR) * wave) for wave in waves]
