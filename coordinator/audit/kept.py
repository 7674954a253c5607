"""Does a new model still catch the attacks that the operator has kept as checks?"""

from typing import NamedTuple

import numpy as np

from coordinator.store.own_rows import OwnRows
from edge_sdk.common.learning.inference import verdicts
from protocol.arrays import Mask
from protocol.model.manifest import Predictor
from protocol.receipts.statement import Check

NAME = "kept attacks"
_MOST_LOST = 0.02  # of a class's flows that were caught, so none of fewer than fifty


class Comparison(NamedTuple):
    flows: int  # distinct ones, of the classes that stay
    before: int  # that were caught, as an attack of any class
    after: int
    lost: dict[str, int]  # by class, where that is too many

    def in_words(self) -> str:
        """Empty if none are kept."""
        told = f"It catches {self.after:,} of the {self.flows:,} kept attacks"
        if self.lost:
            by_class = ", ".join(f"{count:,} {name}" for name, count in self.lost.items())
            return f"{told}, and loses some that were caught: {by_class}."
        return f"{told}; before, {self.before:,} were caught." if self.flows else ""

    def check(self) -> Check:
        """For a receipt. A removal is made whatever it costs."""
        figures = {"flows": self.flows, "caught_before": self.before, "caught_after": self.after}
        stated = {name: float(value) for name, value in figures.items()}
        return Check(
            NAME, "failed" if self.lost else "passed", self.in_words(), stated, required=False
        )


def compare(kept: OwnRows, before: Predictor, after: Predictor) -> Comparison:
    rows = kept.without(after.classes.masked)
    was, is_now, labels = caught(rows, before), caught(rows, after), np.array(rows.labels, np.int64)
    lost = {
        after.classes.names[label]: count
        for label in np.unique(labels).tolist()
        if (count := int((was & ~is_now)[labels == label].sum()))
        > _MOST_LOST * was[labels == label].sum()
    }
    return Comparison(len(labels), int(was.sum()), int(is_now.sum()), lost)


def caught(rows: OwnRows, model: Predictor) -> Mask:
    if not rows.labels:
        return np.zeros(0, bool)
    return np.isin(verdicts(model, rows.flows), model.classes.benign, invert=True)
