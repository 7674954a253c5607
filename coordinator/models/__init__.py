"""The kinds of model that a fleet can have. Other code asks the family, never its name."""

from coordinator.models.family import ModelFamily
from coordinator.models.forest.family import ForestFamily
from coordinator.models.neural.family import NeuralFamily

_BY_NAME: dict[str, ModelFamily] = {
    "forest": ForestFamily(needs_own_rows=False),
    "exact": ForestFamily(needs_own_rows=True),
}


def family_of(model: str) -> ModelFamily:
    """Any other name is a network's: one of ours, or a user's `package.module:factory`."""
    return _BY_NAME.get(model) or NeuralFamily()
