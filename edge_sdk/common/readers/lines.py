"""A file as numbered lines of text. A damaged line is a bad row, and spares the others."""

import gzip
import io
import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeVar

from edge_sdk.common.storage.files import StrPath, unreadable
from protocol.errors import InvalidInput

T = TypeVar("T")

BATCH_ROWS = 512
MAX_LINE = 2**20
MOST_PACKING = 500  # real logs pack 5 to 50 times
UNDECODED = "\ufffd"  # for bytes that are not UTF-8, which matter only in a cell that is used
BROKEN_GZIP = (gzip.BadGzipFile, EOFError, zlib.error)
_UNCHECKED = 2**24  # bytes, before which any packing will do
_BLOCK = 2**16  # characters
_HOLE = "\0" * 4  # more than UTF-16 or UTF-32 put between two letters

Line = tuple[int, str]


class BadRow(InvalidInput):
    line = 0

    @classmethod
    def at(cls, source: str, line: int, problem: object, joint: str = ": ") -> "BadRow":
        bad = cls(f"{source}, line {line}{joint}{problem}")
        bad.line = line
        return bad


OnBadRow = Callable[[BadRow], None]


def refuse(problem: BadRow) -> None:
    raise problem


@contextmanager
def open_bytes(path: StrPath) -> Iterator[io.BufferedReader]:
    """Opened once, so that it may be a pipe."""
    try:
        with open(path, "rb") as raw:
            packed = Path(path).suffix.lower() == ".gz"
            yield io.BufferedReader(_Unpacked(str(path), raw), 2**16) if packed else raw
    except BROKEN_GZIP as error:
        raise InvalidInput(f"{path} is not a whole gzip file ({error}); copy it again") from error
    except OSError as error:
        raise unreadable(path, error) from error


def lines_of(source: str, file: IO[bytes], on_bad_row: OnBadRow) -> Iterator[Line]:
    def blocks() -> Iterator[Iterable[Line]]:
        count = 0
        for block in _blocks(file):
            # A flaw in the first line shows another kind of file, of which no row would be right.
            if not count and (flaw := _flaw(block[0].rstrip("\0"))):
                raise InvalidInput(f"{source} {flaw}")
            text, numbered = "".join(block), enumerate(block, count + 1)
            is_sound = len(text) <= MAX_LINE and "\0" not in text and "\ufeff" not in text
            yield numbered if is_sound else sound(source, numbered, on_bad_row)
            count += len(block)

    return itertools.chain.from_iterable(blocks())


def lines_in(data: bytes) -> list[str]:
    return list(itertools.chain.from_iterable(_blocks(io.BytesIO(data))))


def in_batches(items: Iterable[T]) -> Iterator[list[T]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, BATCH_ROWS)), [])


def sound(source: str, lines: Iterable[Line], on_bad_row: OnBadRow) -> Iterator[Line]:
    for number, line in lines:
        if _HOLE in line:  # a writer lost its power, and went on afterwards
            on_bad_row(BadRow.at(source, number, "is cut short by NUL bytes", " "))
            line = line.rpartition(_HOLE)[2]
        if flaw := _flaw(line):
            on_bad_row(BadRow.at(source, number, flaw, " "))
        else:
            yield number, line.removeprefix("\ufeff")  # joined files repeat their byte-order mark


def _blocks(file: IO[bytes]) -> Iterator[list[str]]:
    """Some lines at a time. Of one that is too long, only the beginning.

    NUL bytes before a line are padding: a writer leaves them that keeps its place in a file that
    was truncated.
    """
    with io.TextIOWrapper(file, "utf-8", "replace", newline="") as text:
        while block := text.read(_BLOCK) + text.readline(MAX_LINE + 1):
            *lines, last = io.StringIO(block, newline="").readlines()
            while last[:1] == "\0":
                if not (last := last.lstrip("\0")).endswith(("\r", "\n")):
                    last += text.readline(max(0, MAX_LINE + 1 - len(last)))
            yield [*([line.lstrip("\0") for line in lines] if "\0" in block else lines), last]
            while len(last) > MAX_LINE and last[-1] not in "\r\n":
                last = text.readline(MAX_LINE + 1)


def _flaw(line: str) -> str | None:
    if "\0" in line:
        return "is not UTF-8 text (it has NUL bytes); save it as UTF-8 CSV"
    return f"is over {MAX_LINE:,} characters long" if len(line) > MAX_LINE else None


class _Unpacked(io.RawIOBase):
    def __init__(self, source: str, packed: IO[bytes]) -> None:
        self._source, self._packed, self._file = source, packed, gzip.GzipFile(fileobj=packed)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count, excess = self._file.readinto(buffer), self._file.tell() - _UNCHECKED
        if excess > 0 and excess > MOST_PACKING * self._packed.tell():
            raise InvalidInput(
                f"{self._source} unpacks to over {MOST_PACKING} times its size, as no real log "
                "does; if it is sound, unpack it yourself"
            )
        return count
