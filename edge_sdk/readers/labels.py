"""Match written labels to a fleet's classes."""

import numpy as np

from edge_sdk.readers.flows import BadRow, Batch
from edge_sdk.readers.table import fold
from protocol.arrays import Ints
from protocol.errors import RescindError
from protocol.model import Classes


def class_index(classes: Classes, name: str) -> int:
    for index, known in enumerate(classes.names):
        if fold(known) == fold(name):
            return index
    raise RescindError(_unknown(classes, name))


def label_indices(batch: Batch, classes: Classes) -> Ints:
    indices = {fold(name): index for index, name in enumerate(classes.names)}
    for line, label in zip(batch.lines, batch.flows.labels, strict=True):
        if not label:
            raise BadRow(f"{batch.source}, line {line}: the label is empty; fill it or use --class")
        if fold(label) not in indices:
            raise BadRow(f"{batch.source}, line {line}: {_unknown(classes, label)}")
    return np.array([indices[fold(label)] for label in batch.flows.labels], np.int64)


def _unknown(classes: Classes, name: str) -> str:
    live = ", ".join(classes.names[index] for index in classes.live)
    return f"the fleet has no class {name[:80]!r}; use one of {live}"
