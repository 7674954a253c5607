"""Files that survive a crash, and the lock that keeps a folder to one process."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from protocol.errors import RescindError, StorageFault

StrPath = str | os.PathLike[str]


class FolderBusy(RescindError):
    """Another process runs this folder."""


def write_atomically(path: Path, data: bytes, mode: int = 0o644) -> None:
    # A fixed name, so that the next write replaces whatever a crash left of this one.
    temporary = path.with_name(f".{path.name}.new")
    try:
        temporary.unlink(missing_ok=True)
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        put_in_place(temporary, path)
    except OSError as error:
        with suppress(OSError):
            temporary.unlink()
        raise StorageFault(
            f"cannot write {path}: {error.strerror}; check the folder and the space on its disk"
        ) from error


def put_in_place(finished: Path, path: Path) -> None:
    _sync(finished)
    finished.replace(path)
    _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_bounded(path: StrPath, limit: int) -> bytes:
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > limit:
                raise RescindError(f"{path} is larger than the limit of {limit:,} bytes")
            return file.read(limit)
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: StrPath, error: OSError) -> RescindError:
    return RescindError(f"cannot read {path}: {error.strerror or error}; check the path")


def require_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise RescindError(f"{folder} already exists and is not empty; choose another folder")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A private place to build `folder` in. It takes the name only if the block succeeds."""
    require_empty(folder)
    target = folder.resolve()
    # An existing folder may be a mount point or the working directory, which cannot be replaced.
    home = next(place for place in (target, *target.parents) if place.exists())
    staging = Path(tempfile.mkdtemp(prefix=".rescind-", dir=home))
    try:
        yield staging
        if home == target:
            for item in staging.iterdir():
                item.rename(target / item.name)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


@contextmanager
def exclusive(folder: Path, busy_message: str, name: str = "lock") -> Iterator[None]:
    """The kernel releases the lock when the process ends, however it ends."""
    with open(folder / name, "a") as file:
        if not _lock(file, fcntl.LOCK_EX):
            time.sleep(0.2)  # `is_locked` holds it for an instant
            if not _lock(file, fcntl.LOCK_EX):
                raise FolderBusy(busy_message)
        yield


def is_locked(folder: Path) -> bool:
    with open(folder / "lock", "a") as file:
        return not _lock(file, fcntl.LOCK_SH)


def _lock(file: TextIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
