"""Delimited text as people save it: find the header and the separator, then stream the rows."""

import csv
import itertools
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from edge_sdk.common.readers.lines import BadRow, Line, OnBadRow, in_batches
from edge_sdk.common.readers.reading import Reading, Remarks
from protocol.errors import InvalidInput

MAX_COLUMNS = 4096
TITLE_LINES = 50
_SEPARATORS = ",;\t|"
_MOST_LINES_OF_A_ROW = 100
_TOTAL = re.compile(r"(\w+ |sub-?)?totals?( .*)?")
_SUMS = {"sum", "summe", "gesamt", "summary", "average", "avg", "mean", "median", "min", "max"}
_WORDLESS = re.compile(r"[\W\d]*(\de[-+]?\d+)?|inf|infinity|nan|n/?a")
# What nfdump writes in place of flows, and after them.
_NFDUMP = ("no matching flows", "summary: ", "time window: ", "total flows processed: ", "sys: ")
_NFDUMP_SUMS = ["flows", "bytes", "packets", "avg_bps"]
_LIKE_A_SUM = re.compile(rf"\s*([,;\t|]|{'|'.join([*_SUMS, *_NFDUMP])})", re.IGNORECASE).match

Row = tuple[int, list[str]]
HeaderScore = Callable[[list[str]], float]


def fold(text: str) -> str:
    """Names, labels and categories match whatever their case, padding and form of accents."""
    return unicodedata.normalize("NFC", text.strip().casefold())


class Part(NamedTuple):
    """Some of a table's rows, of which none is empty."""

    rows: Iterator[Row]
    plain: Sequence[Line] = ()  # the same as lines, if none of those has a quote or may be a sum


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    separator: str
    parts: Iterator[Part]
    heading: list[str] = field(default_factory=list)  # what a reader of later lines must see first

    @property
    def rows(self) -> Iterator[Row]:
        return itertools.chain.from_iterable(part.rows for part in self.parts)


def delimited(
    name: str, top: list[Line], rest: Iterator[Line], score: HeaderScore, reading: Reading
) -> Table:
    """The header is the first of the `top` lines, under any separator, whose cells score highest.

    The reading's `columns` stand in for it, unless the file has them as its header.
    """
    columns = reading.columns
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
    header = [cell.strip() for cell in header]
    parts = _parts(name, itertools.chain(top[start:], rest), header, separator, reading)
    return Table(name, header, separator, parts, heading)


def _parts(
    name: str, lines: Iterator[Line], header: list[str], separator: str, reading: Reading
) -> Iterator[Part]:
    for taken in in_batches(lines):
        if taken[-1][1].lower().startswith(_NFDUMP_SUMS[0]):  # its figures are in the next line
            taken += itertools.islice(lines, 1)
        rows = _rows(name, deque(taken), lines, separator, reading.on_bad_row)
        text = "".join(texts := [text for _, text in taken])
        is_plain = not ('"' in text or "total" in text.lower() or any(map(_LIKE_A_SUM, texts)))
        yield Part(_flows_only(name, rows, header, reading.remarks), taken if is_plain else ())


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


def _rows(
    name: str, ahead: deque[Line], lines: Iterator[Line], separator: str, on_bad_row: OnBadRow
) -> Iterator[Row]:
    """Those that begin `ahead`. A quoted cell may go on in the further `lines`."""

    def following() -> Iterator[str]:
        for place in range(_MOST_LINES_OF_A_ROW):
            if place == len(ahead):
                if (line := next(lines, None)) is None:
                    return
                ahead.append(line)
            yield ahead[place][1]

    while ahead:
        number, text = ahead.popleft()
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
                on_bad_row(BadRow.at(name, number, f"is not CSV ({error}); check its quotes", " "))
                continue
            for _ in range(reader.line_num - 1):
                ahead.popleft()
        if any(map(str.strip, cells)):
            yield number, cells


def _flows_only(
    name: str, rows: Iterator[Row], header: list[str], remarks: Remarks
) -> Iterator[Row]:
    """Joined files repeat their header, and people and nfdump add sums below the rows."""
    folded = list(map(fold, header))
    names = set(folded)
    for number, cells in rows:
        first = cells[0] if cells[0].isdigit() else fold(cells[0])
        if first in names and set(map(fold, cells)) == names:
            if list(map(fold, cells)) != folded:
                raise InvalidInput(
                    f"{name}, line {number} is a header with the columns in another order; "
                    "give the joined files one by one"
                )
        elif first == "flows" and list(map(fold, cells[:4])) == _NFDUMP_SUMS:
            next(rows, None)
        elif first.startswith(_NFDUMP) or _is_a_sum(first, cells):
            remarks.pass_over("summary")
        else:
            yield number, cells


def _is_a_sum(first: str, cells: list[str]) -> bool:
    """Whether the row's only word says so."""
    if first and first.rstrip(":") not in _SUMS and "total" not in "".join(cells).lower():
        return False
    words = [cell.rstrip(":") for cell in map(fold, cells) if not _WORDLESS.fullmatch(cell)]
    return len(words) == 1 and (words[0] in _SUMS or bool(_TOTAL.fullmatch(words[0])))
