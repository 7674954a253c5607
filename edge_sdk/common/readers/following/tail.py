"""Keep a cursor in each file of a log, and read the lines that are new."""

import hashlib
import logging
import os
import select
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from edge_sdk.common.readers.following.generations import MARK, Generation, Generations
from edge_sdk.common.readers.lines import MAX_LINE

_PIECE = 2 * MAX_LINE
_SEARCH_SECONDS = 1.0  # between looks for archives, while nothing seems to rotate
_MOST_STRAYS = 32
_LEEWAY = 2 * 10**9  # nanoseconds that a copy's time may lose

log = logging.getLogger("rescind.readers")


class Cursor(Struct, eq=False):
    inode: int
    offset: int = 0
    lines: int = 0
    first: bytes = b""
    last: bytes = b""
    heading: list[str] = []
    modified: int = 0  # its file's time
    done: bool = False  # its file was rotated away, and read to its end or reported as lost

    def begins(self, file: Generation) -> bool:
        return _digest(file.read(0, min(self.offset, MARK))) == self.first

    def is_in(self, file: Generation) -> bool:
        return self.begins(file) and _digest(file.before(self.offset)) == self.last

    @property
    def is_vague(self) -> bool:
        """So little may be a heading alone, with which the log's other files begin too."""
        return self.offset < MARK

    def put(self, file: Generation, offset: int) -> "Cursor":
        self.inode, self.modified, self.offset = file.inode, file.modified, offset
        self.first, self.last = map(_digest, (file.read(0, min(offset, MARK)), file.before(offset)))
        return self


class Piece(NamedTuple):
    """Whole lines. Their reader keeps the cursor's `lines` and `heading`."""

    source: str
    data: bytes
    cursor: Cursor
    torn: bytes = b""  # the unfinished line that the file before ended in


class Tail:
    """Without `cursors` from an earlier run, it begins with the first line of `path` itself."""

    def __init__(self, path: Path, cursors: list[Cursor] | None) -> None:
        self._path, self._files = path, Generations(path)
        self._searched, self._is_renamed = 0.0, self._files.is_dated
        self._open: list[Cursor] = []  # oldest first
        self._strays: list[Cursor] = []  # whose file is gone, and may turn up as an archive
        for each in filter(lambda each: each.inode, cursors or []):
            # Its inode may have gone to another file meanwhile.
            (self._strays if each.done and each.is_vague else self._open).append(each)
        # No archive from before its time is read.
        horizon = (each for each in cursors or [] if not each.inode)
        self._horizon = next(horizon, None) or Cursor(0, modified=self._files.newest_archive())
        if cursors is None:
            self._open = [Cursor(0, done=True).put(old, old.size) for old in self._files.bygone()]

    @property
    def is_waiting(self) -> bool:
        return self._files.log is None

    @property
    def cursors(self) -> list[Cursor]:
        """Oldest first."""
        return [self._horizon, *self._strays, *self._open]

    def poll(self) -> Iterator[Piece]:
        """The oldest lines that are new, if there are any."""
        self._take_stock()
        for place, cursor in enumerate(self._open):
            file, is_first = self._files[cursor.inode], not cursor.lines
            if (data := self._advance(cursor, file)) is not None:
                earlier = self._open[place - 1] if place and is_first and data else None
                yield Piece(str(file.path), data, cursor, self._torn(earlier) if earlier else b"")
                if len(data) + file.size - cursor.offset > _PIECE:
                    return
            elif any(c.lines for c in self._open[place + 1 :]) and (torn := self._torn(cursor)):
                yield Piece(str(file.path), b"", cursor, torn)
            cursor.modified = file.modified
            cursor.done = not file.is_log and cursor.offset >= file.size

    def beginnings(self) -> Iterator[bytes]:
        """Of the log's earlier files, the latest first."""
        return self._files.beginnings()

    def close(self) -> None:
        while self._files:
            self._files.popitem()[1].close()

    def _advance(self, cursor: Cursor, file: Generation) -> bytes | None:
        known = min(cursor.offset, MARK)
        # One read for the mark and the lines, so that no truncation comes between them.
        found = file.read(cursor.offset - known, known + _PIECE)
        new = found[known:]
        # A writer that keeps its place in a truncated file leaves zeros before it.
        zeros = len(new) - len(new.lstrip(b"\0"))
        data = _whole_lines(new[zeros:])
        if not (zeros or data) or _digest(found[:known]) != cursor.last:
            return None
        read = found[: known + zeros + len(data)]
        if cursor.offset < MARK:
            cursor.first = _digest(read[:MARK])
        cursor.last, cursor.done = _digest(read[-MARK:]), False
        cursor.offset, file.seen = cursor.offset + zeros + len(data), time.monotonic()
        return data

    def _torn(self, cursor: Cursor) -> bytes:
        """The writer has gone on to a later file, so this line will not be finished here."""
        file = self._files[cursor.inode]
        if not (rest := file.read(cursor.offset, _PIECE)) or _whole_lines(rest):
            return b""
        cursor.put(file, cursor.offset + len(rest))
        return rest

    def _take_stock(self) -> None:
        """Give each file its cursor, and say what cannot be found."""
        before = self._files.log
        self._files.look()
        lost, current = self._let_go(), self._files.log
        self._is_renamed |= before not in (None, current)
        if lost or current is not before or time.monotonic() > self._searched + _SEARCH_SECONDS:
            self._search()
            lost, current = lost + self._let_go(), self._files.log
        truncated = [each for each in lost if current and each.inode == current.inode]
        unseen = self._match()
        if gaps := [each for each in self._strays if current and not each.done]:
            for cursor in gaps:
                cursor.done = True
                log.warning(
                    "%s has a gap: it was rotated, and what came after its line %d was not found, "
                    "so flows may have been missed", self._path, cursor.lines,
                )  # fmt: skip
        elif truncated or (unseen and not self._is_renamed):
            log.warning(
                "%s was truncated and its copy is read; a flow logged between the two is lost, "
                "which a rotation by renaming avoids", self._path,
            )  # fmt: skip
        self._strays = [each for each in self._strays if each.offset or not each.done]
        while len(self._strays) > _MOST_STRAYS:
            self._horizon.modified = max(self._horizon.modified, self._strays.pop(0).modified)

    def _search(self) -> None:
        self._searched = time.monotonic()
        read = {(each.inode, each.modified) for each in self._strays if each.done}
        self._files.look()  # a copy may have been made since the last look
        self._files.search(self._horizon.modified, read)

    def _let_go(self) -> list[Cursor]:
        """Close what is finished. Returns the cursors that have lost their place too early."""
        held, lost = dict[int, Cursor](), list[Cursor]()
        for cursor in reversed(self._open):
            file = self._files.get(cursor.inode)
            if file and cursor.inode not in held and cursor.is_in(file):
                if not (file.has_left and cursor.done and cursor.offset >= file.size):
                    held[cursor.inode] = cursor
                    continue
                self._files.pop(file.inode).close()
            lost.insert(0, cursor)
        self._open = list(reversed(held.values()))
        self._strays += lost
        return [cursor for cursor in lost if not cursor.done]

    def _match(self) -> bool:
        """Returns whether a file came and went as the log without being seen."""
        held, unseen = {cursor.inode for cursor in self._open}, False
        free = [file for file in self._files.values() if file.inode not in held]
        for file in sorted(free, key=lambda file: (not file.is_log, file.modified)):
            cursor, is_a_copy = self._stray_in(file), not file.is_log and self._is_a_copy(file)
            if cursor and not (is_a_copy and cursor.is_vague and cursor.offset < file.size):
                self._strays.remove(cursor)
                self._open.append(cursor.put(file, min(cursor.offset, file.size)))
            elif not is_a_copy:
                unseen |= not file.is_log
                self._open.append(Cursor(0).put(file, 0))
            elif file.has_left and not (file.size and file.path.exists()):
                self._files.pop(file.inode).close()
        self._open.sort(key=self._age)
        return unseen

    def _stray_in(self, file: Generation) -> Cursor | None:
        furthest_first = sorted(self._strays, key=lambda c: (-c.offset, c.done, -c.modified))
        begun = [
            each
            for each in furthest_first
            if each.offset and each.begins(file)
            if not (each.is_vague and each.modified > file.modified + _LEEWAY)
            if not (file.is_log and each.done and each.inode != file.inode)
        ]
        # A copy may end before the cursor, if lines came between the copy and the truncation.
        short = (
            each for each in begun if not (file.is_log or each.done) and file.size < each.offset
        )
        return next((each for each in begun if each.is_in(file)), next(short, None))

    def _is_a_copy(self, file: Generation) -> bool:
        """Of a file that is still there to be read, or was until a moment ago."""
        end = file.before(file.size)
        return not end or any(
            original.before(file.size) == end or not cursor.is_in(original)
            for cursor in self._open
            for original in [self._files[cursor.inode]]
        )

    def _age(self, cursor: Cursor) -> tuple[bool, int]:
        file = self._files[cursor.inode]
        return file.is_log, file.modified


class Pipe:
    """Lines as they arrive on a descriptor, such as standard input."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._name = descriptor, name
        self._cursor, self._rest = Cursor(0), b""
        self.ended = False

    def poll(self, timeout: float) -> Iterator[Piece]:
        if select.select([self._descriptor], [], [], timeout)[0]:
            more = os.read(self._descriptor, _PIECE - len(self._rest))
            self._rest, self.ended = self._rest + more, not more
            data = self._rest if self.ended else _whole_lines(self._rest)
            self._rest = self._rest[len(data) :]
            yield Piece(self._name, data, self._cursor)


def _whole_lines(data: bytes) -> bytes:
    """A line that fills a whole piece is past the limit, and is handed on to be refused."""
    end = 1 + max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1))
    return data[:end] if end or len(data) < _PIECE else data


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()
