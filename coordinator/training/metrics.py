"""How well a model's predictions match the labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_sdk.common.learning.inference import decide, live_probabilities, verdicts
from edge_sdk.common.learning.runtime import Forward
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, Ints, Mask
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Model
from protocol.wire.steps import Cell


@dataclass(frozen=True)
class Predictions:
    """Rates are in percent, and each row counts as often as it was seen."""

    labels: Ints
    predicted: Ints
    copies: Ints
    classes: Classes

    @classmethod
    def of(
        cls,
        engine: Forward,
        weights: Floats,
        rows: Examples,
        classes: Classes,
        threshold: float | None = None,
    ) -> "Predictions":
        return cls.from_logits(engine.predict(weights, rows.inputs)[0], rows, classes, threshold)

    @classmethod
    def from_logits(
        cls, logits: Floats, rows: Examples, classes: Classes, threshold: float | None = None
    ) -> "Predictions":
        predicted = decide(live_probabilities(logits, classes), classes, threshold)
        return cls(rows.labels, predicted, rows.copies, classes)

    @classmethod
    def paired(cls, cells: Sequence[Cell], classes: Classes) -> tuple["Predictions", "Predictions"]:
        """Before and after, from a site's scores."""
        table = np.array([(c.label, c.before, c.after, c.rows) for c in cells], np.int64)
        labels, before, after, rows = table.reshape(-1, 4).T
        return cls(labels, before, rows, classes), cls(labels, after, rows, classes)

    def __getitem__(self, rows: Ints | Mask) -> "Predictions":
        return Predictions(self.labels[rows], self.predicted[rows], self.copies[rows], self.classes)

    def among(self, labels: list[int]) -> "Predictions":
        return self[self.labels_in(labels)]

    def labels_in(self, labels: list[int]) -> Mask:
        return np.isin(self.labels, labels)

    def macro_f1(self, over: list[int] | None = None) -> float:
        """Over the classes that have rows, or those of them in `over`."""
        size = len(self.classes.names)
        actual = np.bincount(self.labels, self.copies, size)
        called = np.bincount(self.predicted, self.copies, size)
        hits = np.bincount(self.labels, self.copies * (self.labels == self.predicted), size)
        kept = [index for index in (range(size) if over is None else over) if actual[index]]
        return float(np.mean(200 * hits[kept] / (actual + called)[kept])) if kept else 0.0

    def accuracy(self) -> float:
        return self._rate(self.labels == self.predicted)

    def called_benign(self) -> float:
        return self._rate(np.isin(self.predicted, self.classes.benign))

    def false_alarms(self) -> float:
        benign = self.among(self.classes.benign)
        return benign._rate(~np.isin(benign.predicted, self.classes.benign))

    def detected(self) -> float:
        attacks = self[~self.labels_in(self.classes.benign)]
        return attacks._rate(~np.isin(attacks.predicted, self.classes.benign))

    def recalls(self) -> dict[str, float]:
        rows = np.bincount(self.labels, self.copies)
        hits = np.bincount(self.labels, self.copies * (self.labels == self.predicted))
        present, names = np.flatnonzero(rows), self.classes.names
        return {names[i]: round(float(100 * (hits[i] / rows[i])), 2) for i in present}

    def _rate(self, hits: Mask) -> float:
        return float(100 * np.average(hits, weights=self.copies)) if len(hits) else 0.0


def predictions_on(model: Model, flows: Flows) -> Predictions:
    """Of a released model, on flows that nobody trained on."""
    labels = np.array([model.classes.names.index(label) for label in flows.labels], np.int64)
    predicted = verdicts(model, flows)
    return Predictions(labels, predicted, np.ones_like(labels), model.classes)
