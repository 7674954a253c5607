"""Delimited text as people save it: find the header and the separator, then stream the rows."""

import csv
import gzip
import itertools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from edge_sdk.files import StrPath, unreadable
from protocol.errors import RescindError

MAX_LINE = 2**20
MAX_COLUMNS = 4096
_TITLE_LINES = 50
_SEPARATORS = ",;\t|"


def fold(text: str) -> str:
    """Names, labels and categories match whatever their case and padding."""
    return text.strip().casefold()


@dataclass(frozen=True)
class Table:
    name: str
    header: list[str]
    separator: str
    rows: Iterator[tuple[int, list[str]]]  # with their line numbers; no empty rows


@contextmanager
def open_table(path: StrPath, header_score: Callable[[list[str]], float]) -> Iterator[Table]:
    """The header is the first line, under any separator, whose folded cells score highest."""
    opener = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
            lines = _bounded(str(path), iter(lambda: file.readline(MAX_LINE + 1), ""))
            yield _find_table(str(path), lines, header_score)
    except UnicodeDecodeError as error:
        raise RescindError(f"{path} is not UTF-8 text; save it as UTF-8 CSV") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise RescindError(f"{path} is not a whole gzip file ({error}); copy it again") from error
    except csv.Error as error:
        raise RescindError(f"{path} is not a CSV file ({error}); check its quotes") from error
    except OSError as error:
        raise unreadable(path, error) from error


def _bounded(name: str, lines: Iterator[str]) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise RescindError(f"{name}, line {number} is over {MAX_LINE:,} characters long")
        if "\0" in line:
            raise RescindError(f"{name} is not UTF-8 text (it has NUL bytes); save it as UTF-8 CSV")
        yield line.removeprefix("\ufeff")  # joined files repeat their byte-order mark


def _find_table(name: str, lines: Iterator[str], score: Callable[[list[str]], float]) -> Table:
    top = list(itertools.islice(lines, _TITLE_LINES))
    candidates = [
        (index, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for index, line in enumerate(top)
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise RescindError(f"{name} is empty; give a CSV file with a header and rows")
    index, separator, header = max(
        candidates, key=lambda candidate: score([fold(cell) for cell in candidate[2]])
    )
    if len(header) > MAX_COLUMNS:
        raise RescindError(f"{name} has over {MAX_COLUMNS:,} columns; keep only the features")
    rows = _rows(name, itertools.chain(top[index + 1 :], lines), separator, index + 1)
    # Joined files repeat their header.
    rows = (row for row in rows if row[1] != header)
    return Table(name, [cell.strip() for cell in header], separator, rows)


def _rows(
    name: str, lines: Iterator[str], separator: str, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    # Unless it is strict, the reader lets a stray quote swallow the rest of the file.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = skipped + 1 + reader.line_num
    except csv.Error as error:
        raise RescindError(f"{name}, line {line} is not CSV ({error}); check its quotes") from error
