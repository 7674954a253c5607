"""Flows that a program holds, read by the same rules as a file's. Each is a flow or a bad row."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial

from edge_sdk.common.readers.flows import Batch, batches, reading_for
from edge_sdk.common.readers.lines import BadRow, OnBadRow, refuse
from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.sensors.connections import Connection, Log, gathered
from edge_sdk.common.readers.sensors.records import FAULTS, Records, is_record
from edge_sdk.common.readers.tables.table import Part, Row, Table, fold
from protocol.model.encoder import Schema

_SOURCE = "the given flows"

Numbered = Iterable[tuple[int, Mapping[str, object]]]


def flows_from_mappings(
    rows: Iterable[object], schema: Schema, on_bad_row: OnBadRow = refuse
) -> Iterator[Batch]:
    """A mapping has the fleet's columns, or is a sensor's record."""
    reading = reading_for(schema, on_bad_row)
    for are_records, run in itertools.groupby(
        _numbered(rows, on_bad_row), lambda row: reading.sensors and is_record(row[1])
    ):
        table = (_log if are_records else partial(_table, schema))(run, reading)
        for batch in batches(table, schema, reading):
            yield replace(batch, has_labels=True)
    reading.remarks.say(_SOURCE)


def _numbered(rows: Iterable[object], on_bad_row: OnBadRow) -> Numbered:
    for number, row in enumerate(rows, 1):
        if hasattr(row, "items"):  # as a row of pandas has, which is no `Mapping`
            yield number, row if isinstance(row, dict) else dict(row.items())
        else:
            on_bad_row(BadRow(f"flow {number} is a {type(row).__name__}; give a mapping for each"))


def _log(rows: Numbered, reading: Reading) -> Log:
    records = Records(reading)

    def read() -> Iterator[tuple[int, Connection]]:
        for number, row in rows:
            try:
                if isinstance(found := records.connection(row), str):
                    raise ValueError(f"it is a record of {found[:40]!r}; give only flows")
            except FAULTS as error:
                reading.on_bad_row(BadRow.at(_SOURCE, number, error))
            else:
                yield number, found

    return Log(_SOURCE, gathered(read()))


def _table(schema: Schema, rows: Numbered, reading: Reading) -> Table:
    features = [*schema.numeric, *schema.categorical]
    optional = [name for name in (schema.label, *RawOrigin._fields) if name not in features]
    needed, wanted = list(map(fold, features)), list(map(fold, optional))

    def read() -> Iterator[Row]:
        for number, row in rows:
            cells = {fold(str(name)): "" if x is None else str(x) for name, x in row.items()}
            try:
                found = [cells[name] for name in needed]
            except KeyError as name:
                problem = f"flow {number} has no {name}; give every column of the fleet"
                reading.on_bad_row(BadRow(problem))
            else:
                yield number, found + [cells.get(name, "") for name in wanted]

    return Table(_SOURCE, features + optional, ",", iter([Part(read())]))
