"""Turn a table's rows into flows, by a fleet's schema."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import msgspec
import numpy as np

from edge_sdk.common.readers import connections, sensors
from edge_sdk.common.readers.formats import open_table
from edge_sdk.common.readers.lines import BadRow, OnBadRow, refuse
from edge_sdk.common.readers.origins import Origin, origin_reader
from edge_sdk.common.readers.table import HeaderScore, Row, Table, fold
from edge_sdk.common.storage.files import StrPath
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows, Schema
from protocol.origins import NOWHERE, place

BATCH_ROWS = 512
MAX_WORD = 256  # characters of a category or a label
MISSING = frozenset({"", "-", "nan", "na", "n/a", "null"})
_LARGEST = float(np.finfo(np.float32).max)
_NUMBERS = list[float]
_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")
FORMULA = re.compile(r"'*[-=+@]")  # how a cell begins that a spreadsheet would compute


@dataclass(frozen=True)
class Batch:
    source: str
    flows: Flows
    lines: list[int]
    origins: list[Origin] = field(default_factory=list)  # none, or one for each flow
    has_labels: bool = True  # whether its source has a column of them

    def placed(self) -> Flows:
        """The flows with their times and addresses, if any has one."""
        places = [place(each.time, each.src_ip, each.dest_ip) for each in self.origins]
        if all(each == NOWHERE for each in places):
            return self.flows
        return replace(self.flows, places=np.array(places, object))


def read_flows(path: StrPath, schema: Schema, on_bad_row: OnBadRow = refuse) -> Iterator[Batch]:
    with open_table(path, header_score(schema), schema.columns, on_bad_row) as table:
        yield from batches(table, schema, on_bad_row)


def header_score(schema: Schema) -> HeaderScore:
    wanted = {fold(name) for name in (*schema.numeric, *schema.categorical)}
    return lambda cells: len(wanted.intersection(cells))


def flows_from_mappings(
    rows: Iterable[Mapping[str, object]], schema: Schema, on_bad_row: OnBadRow = refuse
) -> Iterator[Batch]:
    """Rows that a program holds, read by the same rules as a file's."""
    source, features = "the given flows", [*schema.numeric, *schema.categorical]
    optional = [name for name in (schema.label, *Origin._fields) if name not in features]
    needed, wanted = list(map(fold, features)), list(map(fold, optional))

    def read() -> Iterator[Row]:
        for number, row in enumerate(rows, 1):
            cells = {fold(name): "" if value is None else str(value) for name, value in row.items()}
            try:
                if connections.covers(schema.numeric) and sensors.is_record(row):
                    cells.update(zip(connections.HEADER, sensors.record_cells(row), strict=True))
                found = [cells[name] for name in needed]
            except KeyError as name:
                on_bad_row(BadRow(f"flow {number} has no {name}; give every column of the fleet"))
            except (ValueError, OverflowError) as error:
                on_bad_row(BadRow.at(source, number, error))
            else:
                yield number, found + [cells.get(name, "") for name in wanted]

    return batches(Table(source, features + optional, ",", read()), schema, on_bad_row)


def batches(table: Table, schema: Schema, on_bad_row: OnBadRow) -> Iterator[Batch]:
    parser = _RowParser(table, schema)
    while rows := list(itertools.islice(table.rows, BATCH_ROWS)):
        yield parser.parse(rows, on_bad_row)


class _RowParser:
    def __init__(self, table: Table, schema: Schema) -> None:
        self._table, header = table, list(map(fold, table.header))
        self._numeric = _positions(table, schema.numeric)
        self._categorical = _positions(table, schema.categorical)
        self._label = [header.index(name) for name in {fold(schema.label)} if name in header]
        self._twins = [
            (column, other)
            for column in (*self._numeric, *self._categorical, *self._label)
            for other in range(column + 1, len(header))
            if header[other] == header[column]
        ]
        self._origin = origin_reader(table.header)
        self._decimal_marks: set[str] = set()
        self._only_grouped = table.separator == ";"  # so far, every point could group thousands
        self._doubtful = ""

    def parse(self, rows: Sequence[Row], on_bad_row: OnBadRow) -> Batch:
        lines, numbers, words, labels, origins = [], [], [], [], []
        for line, cells in rows:
            try:
                values = self._numbers(line, cells)
                texts = [category(cells[column]) for column in self._categorical]
                label = text(cells[self._label[0]]) if self._label else ""
            except ValueError as error:
                on_bad_row(BadRow.at(self._table.name, line, error))
                continue
            self._check_twins(line, cells)
            lines.append(line)
            numbers.append(values)
            words.append(texts)
            labels.append(label)
            origins.append(self._origin(cells))
        self._check_points()
        flows = Flows(
            finite(np.array(numbers).reshape(len(lines), len(self._numeric))),
            np.array(words, object).reshape(len(lines), len(self._categorical)),
            np.array(labels, object),
        )
        return Batch(self._table.name, flows, lines, origins, bool(self._label))

    def _check_twins(self, line: int, cells: list[str]) -> None:
        """CICFlowMeter writes one of its columns twice."""
        for column, other in self._twins:
            if fold(cells[column]) != fold(cells[other]):
                raise InvalidInput(
                    f"{self._table.name} has the column {self._table.header[column]!r} twice, "
                    f"and they differ at line {line}; remove one"
                )

    def _numbers(self, line: int, cells: list[str]) -> list[float]:
        width = len(self._table.header)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise ValueError(f"it has {len(cells)} cells where the header has {width}")
        if self._table.separator != ";":
            try:
                return msgspec.convert([cells[c] for c in self._numeric], _NUMBERS, strict=False)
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


def number(cell: str, separator: str) -> float:
    if fold(cell) in MISSING:
        return 0.0
    return float(cell.replace(",", ".") if separator == ";" else cell)


def text(cell: str) -> str:
    """Less the apostrophe that keeps a spreadsheet from taking it for a formula."""
    cell = cell.strip()
    if len(cell) > MAX_WORD:
        raise ValueError(f"{cell[:40]!r} and so on is over {MAX_WORD} characters long")
    return cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell


@lru_cache(4096)
def category(cell: str) -> str:
    word = fold(text(cell))
    return "" if word in MISSING else word


def finite(numbers: np.ndarray) -> np.ndarray:
    """NaN counts as 0, like every missing value, and infinity as the largest float32."""
    # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
    return np.asarray(np.nan_to_num(numbers).clip(-_LARGEST, _LARGEST).astype(np.float32) + 0.0)


def _positions(table: Table, names: Sequence[str]) -> list[int]:
    header = [fold(name) for name in table.header]
    if missing := [name for name in names if fold(name) not in header]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        needed = (
            "the fleet takes Zeek's conn.log with its #fields line, or Suricata's EVE log"
            if connections.covers(names)
            else "it needs a header with the columns that the fleet was created with"
        )
        raise InvalidInput(
            f"{table.name} has no column {', '.join(map(repr, missing[:3]))}{more}; {needed}"
        )
    return [header.index(fold(name)) for name in names]
