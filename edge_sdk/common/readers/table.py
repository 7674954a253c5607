"""Delimited text as people save it: find the header and the separator, then stream the rows."""

import csv
import itertools
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from edge_sdk.common.readers.lines import BadRow, Line, OnBadRow
from protocol.errors import InvalidInput

MAX_COLUMNS = 4096
TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_MOST_LINES_OF_A_ROW = 100

Row = tuple[int, list[str]]
HeaderScore = Callable[[list[str]], float]


def fold(text: str) -> str:
    """Names, labels and categories match whatever their case, padding and form of accents."""
    return unicodedata.normalize("NFC", text.strip().casefold())


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    separator: str
    rows: Iterator[Row]  # no empty ones
    heading: list[str] = field(default_factory=list)  # what a reader of later lines must see first


def delimited(
    name: str,
    top: list[Line],
    rest: Iterator[Line],
    score: HeaderScore,
    columns: Sequence[str],
    on_bad_row: OnBadRow,
) -> Table:
    """The header is the first of the `top` lines, under any separator, whose cells score highest.

    `columns` stand in for it, unless the file has them as its header.
    """
    candidates = [
        (index, separator, _cells(name, line, separator))
        for index, line in enumerate(top)
        for separator in _SEPARATORS
        if line[1].strip()
    ]
    if not candidates:
        raise InvalidInput(f"{name} is empty; give a CSV file with a header and rows")
    index, separator, header = max(candidates, key=lambda each: score(list(map(fold, each[2]))))
    heading, start = [top[index][1]], index + 1
    if columns and not _mostly_among(header, columns):
        filled = [each for each in candidates if _is_filled(each[2], len(columns))] or candidates
        start, separator, _ = min(filled, key=lambda c: (c[0], abs(len(c[2]) - len(columns))))
        heading, header = [], list(columns)
    if len(header) > MAX_COLUMNS:
        raise InvalidInput(f"{name} has over {MAX_COLUMNS:,} columns; keep only the features")
    rows = _rows(name, itertools.chain(top[start:], rest), separator, on_bad_row)
    header = [cell.strip() for cell in header]
    return Table(name, header, separator, _without_headers(name, rows, header), heading)


def _cells(name: str, line: Line, separator: str) -> list[str]:
    try:
        return next(csv.reader([line[1]], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise InvalidInput(f"{name}, line {line[0]} is not CSV ({error})") from error


def _mostly_among(cells: list[str], columns: Sequence[str]) -> bool:
    return 2 * len(set(map(fold, cells)).intersection(map(fold, columns))) > len(cells)


def _is_filled(cells: list[str], width: int) -> bool:
    """A row, and no title."""
    return 2 * sum(map(bool, cells)) > width


def _rows(name: str, lines: Iterator[Line], separator: str, on_bad_row: OnBadRow) -> Iterator[Row]:
    ahead: deque[Line] = deque()

    def following() -> Iterator[str]:
        for place in range(_MOST_LINES_OF_A_ROW):
            if place == len(ahead):
                if (line := next(lines, None)) is None:
                    return
                ahead.append(line)
            yield ahead[place][1]

    while line := ahead.popleft() if ahead else next(lines, None):
        number, text = line
        if '"' not in text:
            cells = text.rstrip("\r\n").split(separator)
        else:
            # Strict, or a stray quote would swallow the lines that follow it.
            reader = csv.reader(
                itertools.chain([text], following()),
                delimiter=separator, skipinitialspace=True, strict=True,
            )  # fmt: skip
            try:
                cells = next(reader)
            except csv.Error as error:
                on_bad_row(BadRow(f"{name}, line {number} is not CSV ({error}); check its quotes"))
                continue
            for _ in range(reader.line_num - 1):
                ahead.popleft()
        if any(map(str.strip, cells)):
            yield number, cells


def _without_headers(name: str, rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
    """Joined files repeat their header."""
    folded = list(map(fold, header))
    names = set(folded)
    for number, cells in rows:
        if fold(cells[0]) not in names or set(map(fold, cells)) != names:
            yield number, cells
        elif list(map(fold, cells)) != folded:
            raise InvalidInput(
                f"{name}, line {number} is a header with the columns in another order; "
                "give the joined files one by one"
            )
