"""Local training: what a device, and the coordinator with its own rows, does in a round."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edge_sdk.common.learning.runtime import Engine
from protocol.arrays import Floats, Ints, Mask, one_hot
from protocol.model.canary import Canary
from protocol.model.manifest import Graphs
from protocol.wire.steps import Train

CANARIES_PER_BATCH = 2
_STATISTICS_MOMENTUM = 0.1


@dataclass(frozen=True)
class Examples:
    """Distinct encoded rows, each with the number of times that it was seen."""

    inputs: Floats
    labels: Ints
    copies: Ints

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: Ints | Mask) -> "Examples":
        inputs = self.inputs[rows].astype(np.float32, copy=False)  # a device may keep them compact
        return Examples(inputs, self.labels[rows], self.copies[rows])

    @classmethod
    def concatenate(cls, parts: list["Examples"]) -> "Examples":
        columns = zip(*((part.inputs, part.labels, part.copies) for part in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def without(self, classes: list[int]) -> "Examples":
        if (kept := ~np.isin(self.labels, classes)).all():
            return self
        return Examples(self.inputs[kept], self.labels[kept], self.copies[kept])

    def counts(self, classes: int) -> Ints:
        return np.bincount(self.labels, self.copies, classes).astype(np.int64)

    def draw(
        self, random: np.random.Generator, *shape: int, tilt: float = 0.0, by: Ints | None = None
    ) -> Ints:
        """Row numbers, each with a chance proportional to copies * class count ** -tilt.

        The counts are these rows' own, unless `by` has others.
        """
        counts = np.bincount(self.labels, self.copies) if by is None else np.maximum(by, 1.0)
        chances = self.copies * counts[self.labels] ** -tilt
        return random.choice(len(self), shape, p=chances / chances.sum())


class Adam:
    def __init__(self, size: int) -> None:
        self._mean, self._square = np.zeros(size, np.float32), np.zeros(size, np.float32)
        self._steps = 0

    def direction(self, gradient: Floats, rate: float = 1.0) -> Floats:
        """The moments are plain decayed sums, so each costs one pass less than a mean."""
        self._steps += 1
        self._mean *= 0.9
        self._mean += gradient
        self._square *= 0.99
        self._square += (direction := np.square(gradient))
        np.sqrt(self._square, out=direction)
        direction += 1e-7
        np.divide(self._mean, direction, out=direction)
        direction *= rate * (1 - 0.99**self._steps) ** 0.5 / (1 - 0.9**self._steps)
        return direction


class Optimiser:
    """Adam for a network's parameters, and a moving average for its running statistics."""

    def __init__(self, graphs: Graphs) -> None:
        self._adam, self._statistics = Adam(graphs.parameters), slice(graphs.statistics)

    def descent(self, gradient: Floats, rate: float) -> Floats:
        """What to subtract from the weights."""
        descent = self._adam.direction(gradient, rate)
        descent[self._statistics] = _STATISTICS_MOMENTUM * gradient[self._statistics]
        return descent


def logit_offsets(local_counts: Ints, fleet_counts: Ints, tilt: float) -> Floats:
    """Cancel the skew of the batches, and aim at a prior halfway from the fleet's to uniform."""
    drawn = (1 - tilt) * np.log(local_counts + 0.5)
    return np.asarray(drawn - 0.5 * np.log(fleet_counts + 1), np.float32)


def train(engine: Engine, examples: Examples, step: Train, random: np.random.Generator) -> Floats:
    """The change that `step` makes to its weights, or the direction that it asks for."""
    start = step.weights.decode(engine.graphs.parameters)
    batches = _batches(engine.graphs.batch, examples, step, random)
    if step.gradient:
        total = sum((engine.gradient(start, *batch) for batch in batches), np.zeros_like(start))
        return total / np.float32(-step.steps)
    weights, optimiser = start.copy(), Optimiser(engine.graphs)
    for batch in batches:
        weights -= optimiser.descent(engine.gradient(weights, *batch), step.learning_rate)
    return weights - start


def _batches(
    size: int, examples: Examples, step: Train, random: np.random.Generator
) -> Iterator[tuple[Floats, Floats, Floats]]:
    """Inputs, targets and offsets. Gradients must add up to the fleet's, so take its counts."""
    classes, fleet_counts = len(step.fleet_counts), np.array(step.fleet_counts)
    counts = fleet_counts if step.gradient else examples.counts(classes)
    offsets = np.tile(logit_offsets(counts, fleet_counts, step.tilt), (size, 1))
    canaries = canary_examples(step.canary, examples, step.fleet_counts)
    if len(canaries):
        offsets[:CANARIES_PER_BATCH] = 0
    for rows in examples.draw(random, step.steps, size, tilt=step.tilt, by=counts):
        inputs, labels = with_canaries(examples[rows], canaries, random)
        yield inputs, one_hot(labels, classes), offsets


def with_canaries(
    batch: Examples, canaries: Examples, random: np.random.Generator
) -> tuple[Floats, Ints]:
    """Canaries take the batch's first places: the same small share, wherever rows are used."""
    if len(canaries):
        chosen = canaries[random.integers(len(canaries), size=CANARIES_PER_BATCH)]
        batch.inputs[:CANARIES_PER_BATCH] = chosen.inputs
        batch.labels[:CANARIES_PER_BATCH] = chosen.labels
    return batch.inputs, batch.labels


def canary_examples(canary: Canary | None, like: Examples, fleet_counts: list[int]) -> Examples:
    """Less those that would teach a class which the fleet no longer trains."""
    if canary is None:
        return like[np.zeros(0, np.int64)]
    inputs, labels = canary.rows(like.inputs.shape[1])
    return Examples(inputs, labels, np.ones_like(labels))[np.array(fleet_counts)[labels] > 0]


MOST_IN_MEMORY = 30_000
