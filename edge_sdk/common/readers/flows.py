"""Turn a table's rows or a sensor's connections into flows, by a fleet's schema."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from operator import itemgetter

import msgspec
import numpy as np

from edge_sdk.common.readers.formats import open_table
from edge_sdk.common.readers.lines import BATCH_ROWS as BATCH_ROWS
from edge_sdk.common.readers.lines import BadRow, Line, OnBadRow, in_batches, refuse
from edge_sdk.common.readers.origins import (
    RawOrigin,
    origin_columns,
    origin_reader,
    origins_in,
    origins_of,
)
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.sensors import connections, zeek, zeek_fields
from edge_sdk.common.readers.sensors.connections import Log
from edge_sdk.common.readers.tables.cells import (
    MISSING,
    NUMBER,
    TEXT,
    Splitter,
    category,
    finite,
    mapped,
    number,
    text,
)
from edge_sdk.common.readers.tables.table import HeaderScore, Row, Table, fold
from edge_sdk.common.storage.files import StrPath
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows, Schema
from protocol.origins import LOCAL, Calendar

_NUMBERS = list[float]
_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")


@dataclass(frozen=True)
class Batch:
    source: str
    flows: Flows
    lines: list[int]
    origins: list[RawOrigin] = field(default_factory=list)  # none, or one for each flow
    has_labels: bool = True  # whether its source has a column of them
    calendar: Calendar = LOCAL

    def with_origins(self) -> Flows:
        """The flows with their times and addresses, if any has one."""
        origins = origins_of(self.origins, self.calendar)
        return self.flows if origins is None else replace(self.flows, origins=origins)


def read_flows(path: StrPath, schema: Schema, on_bad_row: OnBadRow = refuse) -> Iterator[Batch]:
    reading = reading_for(schema, on_bad_row)
    with open_table(path, header_score(schema), reading) as table:
        for batch in batches(table, schema, reading):
            reading.remarks.say(table.name)
            yield batch
    reading.remarks.conclude(table.name)


def reading_for(schema: Schema, on_bad_row: OnBadRow) -> Reading:
    sensors, aligned = connections.covers(schema), connections.is_aligned(schema)
    return Reading(schema.columns, schema.label, sensors, aligned, on_bad_row)


def header_score(schema: Schema) -> HeaderScore:
    wanted = {fold(name) for name in (*schema.numeric, *schema.categorical)}
    return lambda cells: len(wanted.intersection(cells))


def batches(table: Table | Log, schema: Schema, reading: Reading) -> Iterator[Batch]:
    """Raises at once if it lacks one of the fleet's columns."""
    if isinstance(table, Log):
        return _connections(table, schema, reading)
    if (
        reading.sensors
        and zeek_fields.is_meant(table.header)
        and not _has_all(table.header, schema)
    ):
        return _connections(zeek.from_table(table, reading), schema, reading)
    return _RowParser(table, schema).batches(reading.on_bad_row)


def _has_all(header: list[str], schema: Schema) -> bool:
    return set(map(fold, header)).issuperset(map(fold, schema.numeric))


def _connections(log: Log, schema: Schema, reading: Reading) -> Iterator[Batch]:
    features = connections.aligned if reading.aligned else connections.as_logged
    numeric = _positions(log.name, connections.NUMERIC, schema.numeric, reading.sensors)
    categorical = _positions(log.name, connections.CATEGORICAL, schema.categorical, reading.sensors)

    def read() -> Iterator[Batch]:
        has_labels = False
        for found in log.batches:
            numbers, words = features(found)
            has_labels = has_labels or bool(found.labels)
            labels = np.array(found.labels or [""] * len(words), object)
            flows = Flows(finite(numbers[:, numeric]), words[:, categorical], labels)
            yield Batch(log.name, flows, found.lines, found.origins, has_labels)

    return read()


class _RowParser:
    def __init__(self, table: Table, schema: Schema) -> None:
        self._table, header = table, list(map(fold, table.header))
        self._numeric, self._categorical = (
            _positions(table.name, table.header, names, connections.covers(schema))
            for names in (schema.numeric, schema.categorical)
        )
        self._label = [header.index(name) for name in {fold(schema.label)} if name in header]
        self._repeated = [
            (column, other)
            for column in (*self._numeric, *self._categorical, *self._label)
            for other in range(column + 1, len(header))
            if header[other] == header[column]
        ]
        numeric = self._numeric  # for a single one, `itemgetter` would give no tuple
        self._pick = itemgetter(*numeric) if numeric[1:] else lambda row: [row[c] for c in numeric]
        self._origin = origin_reader(table.header)
        self._origin_columns = origin_columns(table.header)
        kinds = dict.fromkeys(numeric, NUMBER) | dict.fromkeys(
            {*self._categorical, *self._label, *chain(*self._origin_columns)}, TEXT
        )
        kinds |= {other: kinds[column] for column, other in self._repeated}
        self._splitter = Splitter(table.separator, len(header), kinds)
        self._decimal_marks: set[str] = set()
        self._only_grouped = table.separator == ";"  # so far, every point could group thousands
        self._doubtful = ""

    def batches(self, on_bad_row: OnBadRow) -> Iterator[Batch]:
        for part in self._table.parts:
            if part.plain and self._table.separator != ";" and (batch := self._at_once(part.plain)):
                yield batch
            else:
                yield from (self._one_by_one(rows, on_bad_row) for rows in in_batches(part.rows))

    def _at_once(self, plain: Sequence[Line]) -> Batch | None:
        """None if any of the lines needs a rule or a message of `_one_by_one`."""
        lines, texts = zip(*plain, strict=True)
        found = self._splitter.columns(texts)
        if not found or not all(np.array_equal(found[a], found[b]) for a, b in self._repeated):
            return None
        try:
            numbers = np.array([found[column] for column in self._numeric], float).T
            words = [mapped(category, found[column]) for column in self._categorical]
            labels = mapped(text, found[self._label[0]]) if self._label else [""] * len(lines)
        except ValueError:
            return None
        flows = Flows(
            finite(numbers.reshape(len(lines), -1)),
            np.array(words, object).reshape(-1, len(lines)).T,
            np.array(labels, object),
        )
        origins = origins_in(
            [[found[c] for c in each] for each in self._origin_columns], len(lines)
        )
        return Batch(self._table.name, flows, list(lines), origins, bool(self._label))

    def _one_by_one(self, rows: Sequence[Row], on_bad_row: OnBadRow) -> Batch:
        lines, numbers, words, labels, origins = [], list[float](), [], [], []
        for line, cells in rows:
            try:
                values = self._numbers(line, cells)
                texts = [category(cells[column]) for column in self._categorical]
                label = text(cells[self._label[0]]) if self._label else ""
            except ValueError as error:
                on_bad_row(BadRow.at(self._table.name, line, error))
                continue
            self._check_repeated(line, cells)
            lines.append(line)
            numbers += values
            words.append(texts)
            labels.append(label)
            origins.append(self._origin(cells))
        self._check_points()
        flows = Flows(
            finite(
                np.fromiter(numbers, float, len(numbers)).reshape(len(lines), len(self._numeric))
            ),
            np.array(words, object).reshape(len(lines), len(self._categorical)),
            np.array(labels, object),
        )
        return Batch(self._table.name, flows, lines, origins, bool(self._label))

    def _check_repeated(self, line: int, cells: list[str]) -> None:
        """CICFlowMeter writes one of its columns twice."""
        for column, other in self._repeated:
            if cells[column] != cells[other] and fold(cells[column]) != fold(cells[other]):
                raise InvalidInput(
                    f"{self._table.name} has the column {self._table.header[column]!r} twice, "
                    f"and they differ at line {line}; remove one"
                )

    def _numbers(self, line: int, cells: list[str]) -> list[float]:
        width = len(self._table.header)
        if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
            raise ValueError(f"it has {len(cells)} cells where the header has {width}")
        if self._table.separator != ";":
            try:
                return msgspec.convert(self._pick(cells), _NUMBERS, strict=False)
            except msgspec.ValidationError:
                pass  # the slower path below knows more spellings, and names the cell
        if all(fold(cells[column]) in MISSING for column in self._numeric):
            raise ValueError("it has no number in any column")
        return [self._number(line, cells[column], column) for column in self._numeric]

    def _number(self, line: int, cell: str, column: int) -> float:
        name = self._table.header[column]
        try:
            value = number(cell, self._table.separator)
        except ValueError:
            hint = "; write a decimal point and no digit groups" if "," in cell else ""
            raise ValueError(f"{cell[:40]!r} in column {name!r} is not a number{hint}") from None
        self._decimal_marks.update(mark for mark in ".," if mark in cell)
        if len(self._decimal_marks) == 2:
            raise InvalidInput(
                f"{self._table.name} writes numbers with both '.' and ',' (see {cell[:40]!r} at "
                f"line {line}); save it with one decimal mark and no digit groups"
            )
        if self._only_grouped and "." in cell:
            self._only_grouped = bool(_GROUPED.fullmatch(cell))
            self._doubtful = self._doubtful or f"line {line}: {cell!r}"
        return value

    def _check_points(self) -> None:
        if self._only_grouped and self._doubtful:
            raise InvalidInput(
                f"{self._table.name}, {self._doubtful} could have a decimal point or a digit "
                "group; save the file without digit groups, and with commas between its cells"
            )


def _positions(source: str, header: list[str], names: Sequence[str], sensors: bool) -> list[int]:
    header = list(map(fold, header))
    if missing := [name for name in names if fold(name) not in header]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        needed = (
            "the fleet takes Zeek's conn.log with its #fields line, Suricata's EVE log or a capture"
            if sensors
            else "it needs a header with the columns that the fleet was created with"
        )
        raise InvalidInput(
            f"{source} has no column {', '.join(map(repr, missing[:3]))}{more}; {needed}"
        )
    return [header.index(fold(name)) for name in names]
