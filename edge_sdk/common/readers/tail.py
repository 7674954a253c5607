"""Read a log while it is written, renamed, copied and truncated.

A file is known by its inode and by digests of what was read from it, never by its name.
"""

import hashlib
import os
import re
import select
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from edge_sdk.common.readers.lines import MAX_LINE
from edge_sdk.common.storage.files import unreadable

_PIECE = 2 * MAX_LINE
_MARK = 2048  # bytes at each end of what was read, by which it is recognised
_GRACE_SECONDS = 10.0  # that a writer may go on with a file that has left the folder
_MOST_FILES = 256


class Cursor(Struct):
    inode: int
    offset: int = 0
    lines: int = 0
    first: bytes = b""
    last: bytes = b""
    heading: list[str] = []


class Piece(NamedTuple):
    """Whole lines. Their reader keeps the cursor's `lines` and `heading`."""

    source: str
    data: bytes
    cursor: Cursor


@dataclass
class _File:
    path: Path
    descriptor: int
    seen: float  # when it was last in the folder, or grew
    head: bytes = b""

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def before(self, offset: int) -> bytes:
        return os.pread(self.descriptor, min(offset, _MARK), max(0, offset - _MARK))

    def begins_like(self, cursor: Cursor) -> bool:
        return _digest(self.head[: cursor.offset]) == cursor.first

    def holds(self, cursor: Cursor) -> bool:
        return self.begins_like(cursor) and _digest(self.before(cursor.offset)) == cursor.last

    def place(self, cursor: Cursor, offset: int) -> Cursor:
        cursor.offset, cursor.last = offset, _digest(self.before(offset))
        cursor.first = _digest(self.head[:offset])
        return cursor


class Tail:
    """Without `cursors` from an earlier run, it begins with the first line of `path` itself."""

    def __init__(self, path: Path, cursors: list[Cursor] | None) -> None:
        self._path, self._files = path, dict[int, _File]()
        name, stem, suffix = map(re.escape, (path.name, path.stem, path.suffix))
        stamp = r"[-._]\d[-._:T\d]*"
        self._rotated = re.compile(rf"{name}({stamp}|\.old)|{stem}{stamp}{suffix}")
        self._strays: list[tuple[Cursor, float]] = []  # whose file is gone, and since when
        self.cursors = cursors or []
        self._look()
        if cursors is None:
            old = {inode: file for inode, file in self._files.items() if file.path != path}
            self.cursors = [file.place(Cursor(inode), file.size) for inode, file in old.items()]

    def poll(self) -> Iterator[Piece]:
        """The oldest lines that are new, if there are any."""
        self._look()
        self._match()
        for cursor in self.cursors:
            file, known = self._files[cursor.inode], min(cursor.offset, _MARK)
            # One read for the mark and the lines, so that no truncation comes between them.
            found = os.pread(file.descriptor, known + _PIECE, cursor.offset - known)
            data = _whole_lines(found[known:])
            if data and _digest(found[:known]) == cursor.last:
                if cursor.offset < _MARK:
                    cursor.first = _digest(found[: known + len(data)][:_MARK])
                cursor.last = _digest(found[: known + len(data)][-_MARK:])
                cursor.offset, file.seen = cursor.offset + len(data), time.monotonic()
                # A writer that keeps its place in a truncated file leaves zeros before it.
                yield Piece(str(file.path), data.lstrip(b"\0"), cursor)
                if len(found) == known + _PIECE:
                    return

    def close(self) -> None:
        while self._files:
            os.close(self._files.popitem()[1].descriptor)

    def _look(self) -> None:
        """The log itself comes last, so that a copy of it is never ahead of it."""
        now = time.monotonic()
        for path in (*self._siblings(), self._path):
            try:
                descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                head = os.pread(descriptor, _MARK, 0)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise unreadable(path, error) from error
            if known := self._files.get(inode := os.fstat(descriptor).st_ino):
                os.close(known.descriptor)
            self._files[inode] = _File(path, descriptor, now, head)
        for inode, file in list(self._files.items()):
            unread = any(c.inode == inode and self._has_lines(file, c) for c in self.cursors)
            if now - file.seen > _GRACE_SECONDS and not unread:
                os.close(self._files.pop(inode).descriptor)
            elif file.seen < now:
                file.head = os.pread(file.descriptor, _MARK, 0)

    def _siblings(self) -> list[Path]:
        """The log's rotated forms, oldest first."""
        dated = []
        for path in self._path.parent.iterdir():
            if self._rotated.fullmatch(path.name):
                with suppress(FileNotFoundError):
                    dated.append((path.stat().st_mtime_ns, path))
        return [path for _, path in sorted(dated)[-_MOST_FILES:]]

    def _match(self) -> None:
        """Give each file its cursor: the one it had, that of the file it copies, or a new one."""
        now, held = time.monotonic(), dict[int, Cursor]()
        self._strays = [stray for stray in self._strays if now - stray[1] < _GRACE_SECONDS]
        for cursor in self.cursors:
            if cursor.inode in self._files and self._files[cursor.inode].holds(cursor):
                held[cursor.inode] = cursor
            elif cursor.offset:
                self._strays.append((cursor, now))
        for inode, file in sorted(self._files.items(), key=lambda item: item[1].path != self._path):
            if inode not in held and (found := self._cursor_for(inode, file, held)):
                held[inode] = found
        self.cursors = sorted(held.values(), key=self._age)

    def _cursor_for(self, inode: int, file: _File, held: dict[int, Cursor]) -> Cursor | None:
        is_log = file.path == self._path
        for stray in self._strays:
            cursor = stray[0]
            # A copy may end before the cursor, if lines came between the copy and the truncation.
            short = not is_log and file.size < cursor.offset and file.begins_like(cursor)
            if file.holds(cursor) or short:
                self._strays.remove(stray)
                cursor.inode = inode
                return file.place(cursor, min(cursor.offset, file.size))
        if not is_log and any(self._files[other].head.startswith(file.head) for other in held):
            return None  # a copy, whose original is still there to be read
        return file.place(Cursor(inode), 0)

    def _age(self, cursor: Cursor) -> tuple[bool, int]:
        file = self._files[cursor.inode]
        return file.path == self._path, os.fstat(file.descriptor).st_mtime_ns

    @staticmethod
    def _has_lines(file: _File, cursor: Cursor) -> bool:
        return file.size > cursor.offset and b"\n" in os.pread(
            file.descriptor, _PIECE, cursor.offset
        )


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
