"""A file as numbered lines of text. A damaged line is a bad row, and spares the others."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from edge_sdk.common.storage.files import StrPath, unreadable
from protocol.errors import InvalidInput

MAX_LINE = 2**20
MOST_PACKING = 500  # real logs pack 5 to 50 times
_UNCHECKED = 2**24  # bytes, before which any packing will do
_UNDECODED = re.compile("[\udc80-\udcff]")

Line = tuple[int, str]


class BadRow(InvalidInput):
    @classmethod
    def at(cls, source: str, line: int, problem: object) -> "BadRow":
        return cls(f"{source}, line {line}: {problem}")


OnBadRow = Callable[[BadRow], None]


def refuse(problem: BadRow) -> None:
    raise problem


@contextmanager
def open_lines(path: StrPath, on_bad_row: OnBadRow) -> Iterator[Iterator[Line]]:
    try:
        with open(path, "rb") as raw:
            packed = Path(path).suffix.lower() == ".gz"
            pieces = _pieces(gzip.GzipFile(fileobj=raw) if packed else raw)
            lines = _lines(_within_packing(str(path), pieces, raw) if packed else pieces)
            yield sound(str(path), _of_text(str(path), enumerate(lines, 1)), on_bad_row)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path} is not a whole gzip file ({error}); copy it again") from error
    except OSError as error:
        raise unreadable(path, error) from error


def lines_in(data: bytes) -> list[str]:
    return list(_lines(_pieces(io.BytesIO(data))))


def sound(source: str, lines: Iterable[Line], on_bad_row: OnBadRow) -> Iterator[Line]:
    for number, line in lines:
        if flaw := _flaw(line):
            on_bad_row(BadRow(f"{source}, line {number} {flaw}"))
        else:
            yield number, line.removeprefix("\ufeff")  # joined files repeat their byte-order mark


def _pieces(file: IO[bytes] | gzip.GzipFile) -> Iterator[str]:
    """Lines, of which one that is too long comes in several pieces."""
    with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as text:
        while piece := text.readline(MAX_LINE + 1):
            yield piece


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    """Of a line that is too long, only the beginning."""
    for piece in pieces:
        yield piece
        while len(piece) > MAX_LINE and piece[-1] not in "\r\n":
            piece = next(pieces, "")


def _flaw(line: str) -> str | None:
    if "\0" in line:
        return "is not UTF-8 text (it has NUL bytes); save it as UTF-8 CSV"
    if not line.isascii() and _UNDECODED.search(line):
        return "is not UTF-8 text; save it as UTF-8 CSV"
    return f"is over {MAX_LINE:,} characters long" if len(line) > MAX_LINE else None


def _of_text(source: str, lines: Iterator[Line]) -> Iterator[Line]:
    """A flaw in the first line shows another kind of file, of which no row would be right."""
    if first := next(lines, None):
        if flaw := _flaw(first[1]):
            raise InvalidInput(f"{source} {flaw}")
        yield first
        yield from lines


def _within_packing(source: str, pieces: Iterator[str], packed: IO[bytes]) -> Iterator[str]:
    size, allowed = 0, _UNCHECKED
    for piece in pieces:
        if (size := size + len(piece.encode(errors="surrogateescape"))) > allowed:
            allowed = _UNCHECKED + MOST_PACKING * packed.tell()
            if size > allowed:
                raise InvalidInput(
                    f"{source} unpacks to over {MOST_PACKING} times its size, as no real log does; "
                    "if it is sound, unpack it yourself"
                )
        yield piece
