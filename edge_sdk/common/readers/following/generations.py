"""The files that a rotated log lives in: itself, its renamed or copied forms, and its archives."""

import gzip
import logging
import math
import os
import re
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from edge_sdk.common.readers.lines import BROKEN_GZIP, MAX_LINE
from edge_sdk.common.storage.files import unreadable

MARK = 2048  # bytes at each end of what was read, by which it is recognised
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
# In a name: a date with its time or seconds since 1970, or what stands for one in a pattern.
_STAMP = re.compile(
    r"(?<!\d)(20\d\d[-._]?[01]\d[-._]?[0-3]\d([-._:T]?\d\d)*|1\d{9})(?!\d)|%\w([-._:T]?%\w)*|\*"
)
_ANY_STAMP = r"\d[-._:T\d]*"
_MOST_FILES = 256
_GRACE_SECONDS = 10.0  # that a writer may go on with a file that has left the folder
_BEGINNING = 2**16
_A_DAY = 86400 * 10**9

log = logging.getLogger("rescind.readers")


class Generation:
    """An open file, which can be read whatever becomes of its name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.pread(self._descriptor, 1, 0)  # a folder or a pipe fails here
        except OSError:
            self.close()
            raise
        self.inode = os.fstat(self._descriptor).st_ino
        self.is_log = False
        self.seen = 0.0  # when it was last in the folder, or gave lines

    @property
    def has_left(self) -> bool:
        return not self.is_log and time.monotonic() > self.seen + _GRACE_SECONDS

    @property
    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    @property
    def modified(self) -> int:
        return os.fstat(self._descriptor).st_mtime_ns

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

    def before(self, offset: int) -> bytes:
        return self.read(max(0, offset - MARK), min(offset, MARK))

    def close(self) -> None:
        os.close(self._descriptor)


class Packed(Generation):
    """A gzip file, as if it were unpacked. Opening one that is not whole raises `OSError`."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._file = gzip.GzipFile(fileobj=open(self._descriptor, "rb", closefd=False))  # noqa: SIM115
        try:
            self._head, self._size = self._file.read(MARK), self._file.seek(0, os.SEEK_END)
        except (*BROKEN_GZIP, OSError) as error:
            self.close()
            raise OSError(f"it is not a whole gzip file ({error})") from error
        self._start, self._window = self._size, b""

    @property
    def size(self) -> int:
        return self._size

    def read(self, offset: int, count: int) -> bytes:
        """Going back means unpacking it from the start, so the last part read is kept."""
        if offset + count <= MARK:
            return self._head[offset : offset + count]
        if not self._start <= offset <= self._start + len(self._window):
            self._start, self._window = self._file.seek(offset), b""
        elif offset - self._start > MAX_LINE:
            self._start, self._window = offset - MARK, self._window[offset - MARK - self._start :]
        wanted = offset + count - self._start
        self._window += self._file.read(max(0, wanted - len(self._window)))
        return self._window[offset - self._start : wanted]


class Generations(dict[int, Generation]):
    """The open ones by inode, from where logrotate, Zeek and zeekctl put them.

    Where the name has a date, no file is ever renamed, and the log is the newest of its series.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._homes = path, [path.parent]  # of the folders for each day
        folder = Path(os.path.normpath(path.absolute())).parent
        if folder.name == "current":  # zeekctl's link to its spool
            self._homes.append(folder.parent)
        elif folder.parent.name == "spool":
            self._homes.append(folder.parents[1] / "logs")
        name, stem, suffix = map(re.escape, (path.name, path.stem, path.suffix))
        stamp, series = f"[-._]{_ANY_STAMP}", series_of(path).name
        self.is_dated = bool(_STAMP.search(path.name))
        if self.is_dated:
            name = _ANY_STAMP.join(map(re.escape, series.split("*")))
        self._current = re.compile(name)
        self._rotated = re.compile(rf"{name}({stamp}|\.old)?|{stem}{stamp}{suffix}")
        self._failed: dict[Path, tuple[int, int]] = {}  # as it was then: its size, and its change
        self._reported: dict[Path, tuple[int, int]] = {}
        self.log: Generation | None = None
        try:
            Generation(path).close()
        except FileNotFoundError:
            pass
        except OSError as error:
            raise unreadable(path, error) from error
        self.look()

    def look(self) -> None:
        """The log itself comes last, so that a copy of it is never ahead of it."""
        for path, stat in (siblings := self._siblings()):
            self._keep(path, stat)
        newest = [path for path, _ in siblings if self._current.fullmatch(path.name)][-1:]
        self.log = next((self._keep(*found) for found in _dated(newest or [self._path])), None)
        for file in self.values():
            file.is_log = file is self.log

    def bygone(self) -> list[Generation]:
        """Those from before the one that was named, which for a pattern is the newest."""
        named = next((file for file in self.values() if file.path == self._path), self.log)
        since = named.modified if named and self.is_dated else math.inf
        return [f for f in self.values() if not (f.is_log or f is named) and f.modified <= since]

    def search(self, after: int, read: Container[tuple[int, int]]) -> None:
        """Open the archives from `after` that time, but for those inodes and times in `read`."""
        for path, stat in self._archives(after):
            is_new = stat.st_ino not in self and (stat.st_ino, stat.st_mtime_ns) not in read
            if is_new and (file := self._keep(path, stat)):
                file.seen = -_GRACE_SECONDS  # nobody writes to it

    def newest_archive(self) -> int:
        return max((stat.st_mtime_ns for _, stat in self._archives(0)), default=0)

    def beginnings(self) -> Iterator[bytes]:
        found = _dated(path for path, _ in (*self._siblings(), *self._archives(0)))
        for path, _ in reversed(found[-_MOST_FILES:]):
            with suppress(OSError, *BROKEN_GZIP):
                if path.is_file():
                    with gzip.open(path) if path.suffix == ".gz" else open(path, "rb") as file:
                        yield file.read(_BEGINNING)

    def _keep(self, path: Path, stat: os.stat_result) -> Generation | None:
        if not (file := self.get(stat.st_ino) or self._opened(path, stat)):
            return None
        file.path, file.seen = path, time.monotonic()
        return file

    def _opened(self, path: Path, stat: os.stat_result) -> Generation | None:
        """The second failure is reported. One that is being packed is left until it rests."""
        state, failed = (stat.st_size, stat.st_ctime_ns), self._failed.get(path)
        if path.suffix == ".gz" and failed:
            self._failed[path] = state
            if failed != state or self._reported.get(path) == state:
                return None
        try:
            file = Packed(path) if path.suffix == ".gz" else Generation(path)
        except FileNotFoundError:
            return None
        except OSError as error:
            self._failed[path] = state
            if failed:
                if path not in self._reported:
                    log.warning("cannot read %s, so its flows are missed: %s", path, error)
                self._reported[path] = state
            return None
        self._failed.pop(path, None)
        self._reported.pop(path, None)
        if (known := self.setdefault(file.inode, file)) is not file:  # it was renamed meanwhile
            file.close()
        return known

    def _siblings(self) -> list[tuple[Path, os.stat_result]]:
        others = (
            p for p in _listing(self._path.parent) if self.is_dated or p.name != self._path.name
        )
        return _dated(path for path in others if self._rotated.fullmatch(path.name))[-_MOST_FILES:]

    def _archives(self, after: int) -> list[tuple[Path, os.stat_result]]:
        """Those that are packed, or in a folder for their day."""
        days = [day for home in self._homes for day in _listing(home) if _DAY.fullmatch(day.name)]
        paths = [path for path in _listing(self._path.parent) if path.suffix == ".gz"]
        for day, stat in _dated(days):
            if stat.st_mtime_ns > after - _A_DAY:
                paths += _listing(day)
        dated = _dated(p for p in paths if self._rotated.fullmatch(p.name.removesuffix(".gz")))
        return [(path, stat) for path, stat in dated if stat.st_mtime_ns > after]


def series_of(path: Path) -> Path:
    """The same for all dated files of one log."""
    return path.parent / _STAMP.sub("*", path.name)


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # zeekctl takes the folder away at each stop
        return []


def _dated(paths: Iterable[Path]) -> list[tuple[Path, os.stat_result]]:
    """Those that exist, oldest first."""
    found = []
    for path in paths:
        with suppress(OSError):
            found.append((path, path.stat()))
    return sorted(found, key=lambda each: (each[1].st_mtime_ns, each[0]))
