"""Tell a file's format from its beginning."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from edge_sdk.common.readers.lines import Line, lines_of, open_bytes
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.sensors import records, zeek, zeek_fields
from edge_sdk.common.readers.sensors.captures import from_capture
from edge_sdk.common.readers.sensors.connections import Log
from edge_sdk.common.readers.sensors.packets import is_capture
from edge_sdk.common.readers.tables.table import TITLE_LINES, HeaderScore, Table, delimited
from edge_sdk.common.storage.files import StrPath


@contextmanager
def open_table(path: StrPath, score: HeaderScore, reading: Reading) -> Iterator[Table | Log]:
    name = str(path)
    with open_bytes(path) as file:
        if is_capture(file.peek()):
            yield from_capture(name, file, reading)
        else:
            yield table_of(name, lines_of(name, file, reading.on_bad_row), score, reading)


def table_of(name: str, lines: Iterator[Line], score: HeaderScore, reading: Reading) -> Table | Log:
    top = list(itertools.islice(lines, TITLE_LINES))
    if zeek.has_heading(top):
        return zeek.from_lines(name, itertools.chain(top, lines), reading)
    if records.is_json(top):
        return records.from_json(name, itertools.chain(top, lines), reading)
    if not reading.sensors:
        return delimited(name, top, lines, score, reading)
    table = delimited(
        name, top, lines, lambda row: score(row) + zeek_fields.field_score(row), reading
    )
    if zeek_fields.is_complete(table.header):
        return zeek.from_table(table, reading)
    if zeek.is_stock(top) and not reading.columns:
        return zeek.from_lines(name, itertools.chain(top, lines), reading)
    return table
