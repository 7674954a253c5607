"""Why this answer? The features that it depends on most, found by trying other values for each."""

import numpy as np
from msgspec import Struct

from edge_sdk.common.learning.runtime import runtime_of
from edge_sdk.common.readers.sensors.connections import SENSOR_FIELDS
from protocol.arrays import Floats, Ints
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

_MOST_REASONS = 3
_LEAST_SHARE = 0.1


class Reason(Struct, frozen=True):
    feature: str
    field: str  # what the sensor calls it, or else the file
    value: float | str
    share: float  # of what the answer loses when each feature in turn is changed


def reasons(
    model: Model, weights: Floats, flows: Flows, given: Ints, sensor: str, threads: int
) -> list[list[Reason]]:
    """For each flow. There are none if no single change weakens its answer."""
    if (schema := model.encoder.schema).shape:
        raise InvalidInput("this fleet takes arrays, which have no features to name")

    def lead(numbers: Floats, words: np.ndarray) -> Floats:
        """Of the given class, over the likeliest on the other side: attack or benign."""
        inputs = model.encoder.encode(Flows(numbers, words, flows.labels))
        logits, _ = runtime_of(model, threads).predict(weights, inputs)
        own = logits[np.arange(len(given)), given]
        return np.asarray(own - np.where(rivals, logits, -np.inf).max(axis=1))

    is_benign = np.isin(np.arange(len(model.classes.names)), model.classes.benign)
    rivals = is_benign != is_benign[given, None]
    rivals[:, model.classes.masked] = False
    known = [each.words[:3] for each in model.encoder.vocabularies] or [[]] * len(
        schema.categorical
    )
    leads = [
        [lead(_with(flows.numbers, column, other), flows.words) for other in _other_numbers(values)]
        for column, values in enumerate(flows.numbers.T)
    ] + [
        [lead(flows.numbers, _with(flows.words, column, other)) for other in ["?", *words]]
        for column, words in enumerate(known)
    ]
    as_it_is = lead(flows.numbers, flows.words)
    losses = np.array([(as_it_is - each).clip(0).mean(axis=0) for each in leads]).T
    shares = losses / losses.sum(axis=1, keepdims=True).clip(1e-9)
    names, fields = [*schema.numeric, *schema.categorical], SENSOR_FIELDS.get(sensor, {})
    return [
        [
            Reason(names[i], fields.get(names[i], names[i]), values[i], round(float(share[i]), 2))
            for i in np.argsort(-share, kind="stable")[:_MOST_REASONS]
            if share[i] >= _LEAST_SHARE or 0 < share[i] == share.max()
        ]
        for share, numbers, words in zip(shares, flows.numbers, flows.words, strict=True)
        for values in [[*(float(str(number)) for number in numbers), *words]]
    ]


def _other_numbers(values: np.ndarray) -> list[np.ndarray]:
    """Far enough to leave any range that the model knows them by."""
    return [0 * values, values / 8, values * 8 + 1, values * 64 + 64]


def _with(table: np.ndarray, column: int, values: object) -> np.ndarray:
    changed = table.copy()
    changed[:, column] = values
    return changed
