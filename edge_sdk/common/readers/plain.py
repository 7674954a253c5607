"""A short cut through `mappings`, for a program that scores a few flows at a time.

There, matching the names to the fleet's columns costs far more than reading the values.
"""

import math
import re
from operator import itemgetter

import msgspec
import numpy as np

from edge_sdk.common.readers.flows import BATCH_ROWS, Batch
from edge_sdk.common.readers.origins import COLUMNS, RawOrigin, origin_reader
from edge_sdk.common.readers.sensors import connections
from edge_sdk.common.readers.sensors.records import is_record
from edge_sdk.common.readers.tables.cells import category
from edge_sdk.common.readers.tables.table import fold
from protocol.model.encoder import Flows, Schema

_NUMBERS = list[float]
_FINITE = 1e38  # as float32
_MOST_LAYOUTS = 64
_ZERO = np.zeros((), np.float32)  # adding it turns -0.0 into 0.0
_UNLABELLED = np.full(BATCH_ROWS, "", object)


class PlainReader:
    """For dicts with the fleet's columns and finite numbers. It gives what `mappings` would."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self._layouts: dict[tuple[object, ...], _Layout | None] = {}

    def batch(self, given: object) -> Batch | None:
        """Without labels. None if the rows need all the rules, or a message."""
        rows = [given] if type(given) is dict else given
        if type(rows) is not list or not 0 < len(rows) <= BATCH_ROWS:
            return None
        read = []
        for row in rows:
            if not ((layout := self._layout(row)) and (found := layout.read(row))):
                return None
            read.append(found)
        numbers, words, origins = zip(*read, strict=True)
        flows = Flows(
            np.array(numbers, np.float32) + _ZERO, np.array(words, object), _UNLABELLED[: len(rows)]
        )
        return Batch("", flows, list(range(1, len(rows) + 1)), list(origins))

    def _layout(self, row: object) -> "_Layout | None":
        if type(row) is not dict:
            return None
        try:
            return self._layouts[tuple(row)]
        except KeyError:
            schema, keys = self.schema, {fold(str(key)): key for key in row}
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts.clear()
        fits = len(schema.numeric) > 1 and not (connections.covers(schema) and is_record(row))
        fits &= all(fold(name) in keys for name in (*schema.numeric, *schema.categorical))
        return self._layouts.setdefault(tuple(row), _Layout(schema, keys) if fits else None)


class _Layout:
    def __init__(self, schema: Schema, keys: dict[str, object]) -> None:
        self._numbers = itemgetter(*(keys[fold(name)] for name in schema.numeric))
        self._words = [keys[fold(name)] for name in schema.categorical]
        names = map(fold, (*schema.numeric, *schema.categorical, *RawOrigin._fields))
        placing = [n for n in names if n in keys and any(re.fullmatch(c, n) for c in COLUMNS)]
        self._placing, self._origin = [keys[name] for name in placing], origin_reader(placing)

    def read(self, row: dict[object, object]) -> tuple[list[float], list[str], RawOrigin] | None:
        try:
            numbers = msgspec.convert(self._numbers(row), _NUMBERS, strict=False)
            words = [category(_cell(row[key])) for key in self._words]
        except (ValueError, msgspec.ValidationError):
            return None
        if not math.hypot(*numbers) < _FINITE:
            return None
        return numbers, words, self._origin([_cell(row[key]) for key in self._placing])


def _cell(value: object) -> str:
    return "" if value is None else str(value)
