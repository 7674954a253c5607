"""Zeek's `conn.log` as delimited text: with its heading, from `zeek-cut`, or from a spreadsheet."""

import re
from collections.abc import Iterable, Iterator, Sequence, Set

from edge_sdk.common.readers.lines import BadRow, Line, in_batches
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.sensors.connections import Connection, Connections, Log, gathered
from edge_sdk.common.readers.sensors.zeek_fields import COUNTS, UNSET, at_places, lacking
from edge_sdk.common.readers.tables.cells import Splitter
from edge_sdk.common.readers.tables.table import Row, Table
from protocol.errors import InvalidInput

# What `zeek-cut` prints when it is given no field: these, and later versions' additions.
_STOCK = (
    "ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "service", "duration",
    "orig_bytes", "resp_bytes", "conn_state", "local_orig", "local_resp", "missed_bytes", "history",
    *COUNTS, "tunnel_parents",
)  # fmt: skip
_STOCK_FIELDS = at_places(_STOCK, "")
_STOCK_ROW = re.compile(
    r"([^\t]*\t){6}(tcp|udp|icmp|unknown_transport)\t([^\t]*\t){4}[A-Z0-3]{2,6}\t([-TF]\t){2}"
    r"[^\t]*\t[^\t]*(\t\d+){4}\t"
)
_SETTING = re.compile(r"#(separator|fields|unset_field|empty_field)\W")
_ESCAPE = re.compile(r"\\x([0-9a-fA-F]{2})")

_LABEL_GAP = "   "  # with which IoT-23 appends its labels


def has_heading(top: list[Line]) -> bool:
    return any(line.startswith(("#separator ", "#fields\t")) for _, line in top)


def is_stock(top: list[Line]) -> bool:
    """Rows without a heading, of which the first may have lost its beginning."""
    filled = [line for _, line in top if line.strip()]
    return any(map(_STOCK_ROW.match, filled[:2]))


def from_table(table: Table, reading: Reading) -> Log:
    """As from `zeek-cut -m`, or a spreadsheet."""
    layout = _Layout(table.name, table.header, table.separator, reading)

    def one_by_one(rows: Iterable[Row]) -> Iterator[tuple[int, Connection]]:
        for line, cells in rows:
            try:
                yield line, layout.connection(cells)
            except (ValueError, OverflowError) as error:
                reading.on_bad_row(BadRow.at(table.name, line, error))

    def batches() -> Iterator[Connections]:
        for part in table.parts:
            found = layout.connections(part.plain) if part.plain else None
            yield from [found] if found else gathered(one_by_one(part.rows))

    return Log(table.name, batches(), table.heading)


def from_lines(name: str, lines: Iterable[Line], reading: Reading) -> Log:
    log = _Lines(name, reading)
    return Log(name, log.batches(lines), log.heading)


class _Layout:
    def __init__(self, source: str, names: Sequence[str], separator: str, reading: Reading) -> None:
        self._fields, self.width = at_places(names, reading.label), len(names)
        if missing := self._fields.lacks():
            raise InvalidInput(
                f"{source} {lacking(missing)}; give Zeek's conn.log with those in it"
            )
        self._separator = separator
        self._splitter = Splitter(separator, len(names), self._fields.kinds)

    def connection(self, cells: list[str], unset: Set[str] = UNSET) -> Connection:
        if len(cells) < self.width or any(map(str.strip, cells[self.width :])):
            raise ValueError(f"it has {len(cells)} cells where the header names {self.width}")
        return self._fields.connection(cells, unset)

    def connections(self, plain: Sequence[Line], unset: Set[str] = UNSET) -> Connections | None:
        lines, texts = zip(*plain, strict=True)
        if texts[0].count(self._separator) < self.width - 1:
            texts = tuple(text.replace(_LABEL_GAP, self._separator) for text in texts)
        text = "".join(texts)
        is_plain = text.isascii() and " " not in text and "#" not in text
        columns = self._splitter.columns(texts) if is_plain else None
        return self._fields.connections(lines, columns, unset) if columns else None


class _Lines:
    """Joined logs repeat their heading, and may change it."""

    def __init__(self, name: str, reading: Reading) -> None:
        self._name, self._reading = name, reading
        self.heading = ["#separator \\x09"]
        self._said = {"separator": self.heading[0]}
        self._separator, self._unset = "\t", set(UNSET)
        self._layout: _Layout | None = None

    def batches(self, lines: Iterable[Line]) -> Iterator[Connections]:
        for taken in in_batches(lines):
            found = self._layout.connections(taken, self._unset) if self._layout else None
            yield from [found] if found else gathered(self._one_by_one(taken))

    def _one_by_one(self, lines: Iterable[Line]) -> Iterator[tuple[int, Connection]]:
        for line, text in lines:
            if (row := text.rstrip("\r\n")).startswith("#"):
                self._heed(row)
            elif row.strip():
                try:
                    yield line, self._connection(row)
                except (ValueError, OverflowError) as error:
                    self._reading.on_bad_row(BadRow.at(self._name, line, error))

    def _heed(self, row: str) -> None:
        if not (setting := _SETTING.match(row)):
            return
        key, value = setting[1], row[setting.end() :]
        self._said[key] = row
        self.heading[:] = self._said.values()
        if key == "separator":
            self._separator = _ESCAPE.sub(lambda x: chr(int(x[1], 16)), value.strip()) or "\t"
        elif key == "fields":
            names = value.split(self._separator)
            names = _labels_apart(names) if "label" in names[-1].lower() else names
            self._layout = _Layout(self._name, names, self._separator, self._reading)
        else:
            self._unset.add(value)

    def _connection(self, row: str) -> Connection:
        if self._layout:
            if len(cells := row.split(self._separator)) < self._layout.width:
                cells = _labels_apart(cells)
            return self._layout.connection(cells, self._unset)
        if not _STOCK_ROW.match(row):
            raise ValueError("no #fields line comes before it")
        return _STOCK_FIELDS.connection(row.split("\t"))


def _labels_apart(cells: list[str]) -> list[str]:
    return [*cells[:-1], *cells[-1].split()]
