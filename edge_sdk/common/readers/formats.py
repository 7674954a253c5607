"""Tell a file's format from its first lines."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from edge_sdk.common.readers import sensors
from edge_sdk.common.readers.lines import Line, OnBadRow, open_lines, refuse
from edge_sdk.common.readers.table import TITLE_LINES, HeaderScore, Table, delimited
from edge_sdk.common.storage.files import StrPath


@contextmanager
def open_table(
    path: StrPath, score: HeaderScore, columns: Sequence[str] = (), on_bad_row: OnBadRow = refuse
) -> Iterator[Table]:
    with open_lines(path, on_bad_row) as lines:
        yield table_of(str(path), lines, score, columns, on_bad_row)


def table_of(
    name: str,
    lines: Iterator[Line],
    score: HeaderScore,
    columns: Sequence[str],
    on_bad_row: OnBadRow,
) -> Table:
    top = list(itertools.islice(lines, TITLE_LINES))
    if sensors.is_zeek_tsv(top):
        return sensors.zeek_table(name, top, itertools.chain(top, lines), on_bad_row)
    if sensors.is_json(top):
        return sensors.json_table(name, itertools.chain(top, lines), on_bad_row)
    return delimited(name, top, lines, score, columns, on_bad_row)
