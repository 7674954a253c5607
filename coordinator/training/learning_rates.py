"""Learning-rate schedules."""

import math
from dataclasses import dataclass

from coordinator.store.records import Recipe

_FLOOR = 0.03


@dataclass(frozen=True)
class LocalTraining:
    """What each participant does in one round."""

    learning_rate: float
    steps: int


def training_schedule(recipe: Recipe, rounds: int) -> list[LocalTraining]:
    """A single round is the last of two, since one at the full rate ends badly."""
    rates = cosine(recipe.learning_rate, max(rounds, 2))[-rounds:]
    return [LocalTraining(rate, recipe.local_steps) for rate in rates]


def cosine(peak: float, length: int) -> list[float]:
    waves = ((1 + math.cos(math.pi * step / length)) / 2 for step in range(length))
    return [peak * (_FLOOR + (1 - _FLOOR) * wave) for wave in waves]
