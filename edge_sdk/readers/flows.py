"""Turn a table's rows into flows, by a fleet's schema."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from edge_sdk.files import StrPath
from edge_sdk.readers.table import Table, fold, open_table
from protocol.encoder import Flows, Schema
from protocol.errors import RescindError

BATCH_ROWS = 512
MISSING = frozenset({"", "-", "nan", "na", "n/a", "null"})
_LARGEST = float(np.finfo(np.float32).max)
_GROUPED = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")


class BadRow(RescindError):
    pass


def refuse(problem: BadRow) -> None:
    raise problem


@dataclass(frozen=True)
class Batch:
    source: str
    flows: Flows
    lines: list[int]


def read_flows(
    path: StrPath, schema: Schema, *, labelled: bool, on_bad_row: Callable[[BadRow], None] = refuse
) -> Iterator[Batch]:
    wanted = {fold(name) for name in (*schema.numeric, *schema.categorical)}
    with open_table(path, lambda cells: len(wanted.intersection(cells))) as table:
        yield from _batches(table, schema, labelled, on_bad_row)


def flows_from_mappings(
    rows: Iterable[Mapping[str, object]],
    schema: Schema,
    *,
    labelled: bool,
    on_bad_row: Callable[[BadRow], None] = refuse,
) -> Iterator[Batch]:
    """Rows that a program holds, read by the same rules as a file's."""
    header = [*schema.numeric, *schema.categorical, *([schema.label] if labelled else [])]

    def cells(number: int, row: Mapping[str, object]) -> tuple[int, list[str]]:
        folded = {fold(name): "" if value is None else str(value) for name, value in row.items()}
        if missing := [name for name in header if fold(name) not in folded]:
            raise BadRow(f"flow {number} has no {missing[0]!r}; give every column of the fleet")
        return number, [folded[fold(name)] for name in header]

    table = Table("the given flows", header, ",", itertools.starmap(cells, enumerate(rows, 1)))
    return _batches(table, schema, labelled, on_bad_row)


def _batches(
    table: Table, schema: Schema, labelled: bool, on_bad_row: Callable[[BadRow], None]
) -> Iterator[Batch]:
    parser = RowParser(table, schema, labelled=labelled)
    while rows := list(itertools.islice(table.rows, BATCH_ROWS)):
        yield parser.parse(rows, on_bad_row)


class RowParser:
    def __init__(self, table: Table, schema: Schema, *, labelled: bool) -> None:
        self._table = table
        self._numeric = _positions(table, schema.numeric)
        self._categorical = _positions(table, schema.categorical)
        self._label = _positions(table, [schema.label])[0] if labelled else None
        self._decimal_marks: set[str] = set()
        self._only_grouped = table.separator == ";"  # so far, every point could group thousands
        self._doubtful = ""

    def parse(
        self, rows: Sequence[tuple[int, list[str]]], on_bad_row: Callable[[BadRow], None] = refuse
    ) -> Batch:
        lines, numbers, words, labels = [], [], [], []
        for line, cells in rows:
            try:
                numbers.append(self._numbers(line, cells))
            except ValueError as error:
                on_bad_row(BadRow(f"{self._table.name}, line {line}: {error}"))
                continue
            lines.append(line)
            words.append([category(cells[column]) for column in self._categorical])
            labels.append("" if self._label is None else cells[self._label].strip())
        self._check_points()
        flows = Flows(
            finite(np.array(numbers).reshape(len(lines), len(self._numeric))),
            np.array(words, object).reshape(len(lines), len(self._categorical)),
            np.array(labels, object),
        )
        return Batch(self._table.name, flows, lines)

    def _numbers(self, line: int, cells: list[str]) -> list[float]:
        width = len(self._table.header)
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise ValueError(f"it has {len(cells)} cells where the header has {width}")
        if self._table.separator != ";":
            try:
                return [float(cells[column]) for column in self._numeric]
            except ValueError:
                pass  # the slower path below knows missing values, and names the cell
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
            raise RescindError(
                f"{self._table.name} writes numbers with both '.' and ',' (see {cell[:40]!r} at "
                f"line {line}); save it with one decimal mark and no digit groups"
            )
        if self._only_grouped and "." in cell:
            self._only_grouped = bool(_GROUPED.fullmatch(cell))
            self._doubtful = self._doubtful or f"line {line}: {cell!r}"
        return value

    def _check_points(self) -> None:
        if self._only_grouped and self._doubtful:
            raise RescindError(
                f"{self._table.name}, {self._doubtful} could have a decimal point or a digit "
                "group; save the file without digit groups, and with commas between its cells"
            )


def number(cell: str, separator: str) -> float:
    if fold(cell) in MISSING:
        return 0.0
    return float(cell.replace(",", ".") if separator == ";" else cell)


def category(cell: str) -> str:
    word = fold(cell)
    return "" if word in MISSING else word


def finite(numbers: np.ndarray) -> np.ndarray:
    """NaN counts as 0, like every missing value, and infinity as the largest float32."""
    # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
    return np.asarray(np.nan_to_num(numbers).clip(-_LARGEST, _LARGEST).astype(np.float32) + 0.0)


def _positions(table: Table, names: Sequence[str]) -> list[int]:
    header = [fold(name) for name in table.header]
    if missing := [name for name in names if fold(name) not in header]:
        more = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
        raise RescindError(
            f"{table.name} has no column {', '.join(map(repr, missing[:3]))}{more}; "
            "it needs a header with the columns that the fleet was created with"
        )
    if twice := [name for name in names if header.count(fold(name)) > 1]:
        raise RescindError(f"{table.name} has the column {twice[0]!r} twice; remove one")
    return [header.index(fold(name)) for name in names]
