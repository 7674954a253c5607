"""Files and folders that survive a crash, and the lock that keeps a folder to one process."""

import fcntl
import hashlib
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from protocol.errors import InvalidInput, NotFound, RescindError, StorageFault, WrongState

StrPath = str | os.PathLike[str]

# A workshop is the hidden folder in which another is built. Its process holds a lock on it.
_WORKSHOPS = ".rescind-" + "[0-9a-f]" * 16
_STAGING = "new"
_MOVING = "moving"  # lists the staged names, once they begin to move into an existing folder
_MEMOS = "memo-*"


class FolderBusy(WrongState):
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
                raise InvalidInput(f"{path} is larger than the limit of {limit:,} bytes")
            return file.read(limit)
    except OSError as error:
        raise unreadable(path, error) from error


def read_text(path: StrPath, most_bytes: int) -> str:
    """A small file that a person has saved. Bytes that are not UTF-8 become U+FFFD."""
    return read_bounded(path, most_bytes).decode("utf-8-sig", "replace")


def unreadable(path: StrPath, error: OSError) -> RescindError:
    return NotFound(f"cannot read {path}: {error.strerror or error}; check the path")


def legible(text: str) -> str:
    """With the bytes of a file's name that are not UTF-8 spelled out, as in `caf\\xe9.csv`."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def require_empty(folder: Path) -> None:
    """What a killed `new_folder` left does not count, and is wiped."""
    clear_leftovers(folder)
    if folder.is_dir():
        found = sorted(item.name for item in folder.iterdir() if not item.match(_WORKSHOPS))
        if found:
            raise WrongState(
                f"{folder} already exists and is not empty (it holds {found[0]}); "
                "choose another folder"
            )
    elif folder.exists():
        raise WrongState(f"{folder} already exists and is not empty; choose another folder")


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """A private place to build `folder` in. It takes the name only if the block succeeds."""
    require_empty(folder)
    target = folder.resolve()
    # An existing folder may be a mount point or the working directory, which cannot be replaced.
    workshop, *farther = _workshops_for(target)
    with _occupied(workshop, folder):
        inherited = any(workshop.glob(_MEMOS))
        try:
            require_empty(folder)  # another process may have finished it meanwhile
            _tidy(workshop)
            for earlier in filter(Path.exists, farther):  # from before a folder on the way existed
                with _occupied(earlier, folder):
                    for memo in earlier.glob(_MEMOS):
                        write_atomically(workshop / memo.name, memo.read_bytes(), 0o600)
                        inherited = True
                    shutil.rmtree(earlier)
            (workshop / _STAGING).mkdir(0o700)
            yield workshop / _STAGING
            _deliver(workshop, target)
            inherited = False
        finally:
            _tidy(workshop)
            if not inherited:
                shutil.rmtree(workshop, ignore_errors=True)


def remembered(staging: Path, name: str, fresh: bytes) -> bytes:
    """What a killed attempt at this `new_folder` kept under `name`, or else `fresh`, now kept."""
    memo = staging.with_name(_MEMOS.replace("*", name))
    if not memo.exists():
        write_atomically(memo, fresh, 0o600)
    return memo.read_bytes()


def clear_leftovers(folder: Path) -> None:
    """Wipe the workshops of dead processes, in `folder`, beside it and on the way to it.

    Memos stay until the folder that they are for is finished.
    """
    target = folder.resolve()
    own = _workshops_for(target)
    for workshop in {*own, *(found for near in own[:2] for found in near.parent.glob(_WORKSHOPS))}:
        with _claim(workshop) as abandoned:
            if abandoned:
                _tidy(workshop)
                finished = workshop in own and any(target.glob("*.db"))
                if finished or not any(workshop.iterdir()):
                    shutil.rmtree(workshop)


def _workshops_for(target: Path) -> list[Path]:
    """One in each folder that exists on the way to `target`, the nearest first."""
    return [
        home / f".rescind-{hashlib.sha256(bytes(target.relative_to(home))).hexdigest()[:16]}"
        for home in (target, *target.parents)
        if home.is_dir()
    ]


@contextmanager
def _claim(workshop: Path) -> Iterator[bool]:
    """Whether it is this user's, and no other process's for the length of the block."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(workshop, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            found = os.fstat(descriptor)
            claimed = os.path.samestat(found, workshop.lstat()) and _is_ours(found, workshop)
        except OSError:
            claimed = False
        yield claimed


def _is_ours(found: os.stat_result, workshop: Path) -> bool:
    """Where a file system has no owners, as on a memory stick, all is its parent's."""
    return found.st_uid in (os.geteuid(), workshop.parent.stat().st_uid)


@contextmanager
def _occupied(workshop: Path, folder: Path) -> Iterator[None]:
    for _ in range(3):
        with suppress(FileExistsError):
            workshop.mkdir(0o700)
        with _claim(workshop) as claimed:
            if claimed:
                yield
                return
        time.sleep(0.2)  # `clear_leftovers` holds it for an instant
    raise FolderBusy(
        f"another process or user is creating {folder}, in {workshop}; wait for it to end"
    )


def _deliver(workshop: Path, target: Path) -> None:
    staging = workshop / _STAGING
    if workshop.parent != target:
        target.parent.mkdir(parents=True, exist_ok=True)
        return put_in_place(staging, target)
    # The database goes last, so that nobody can have used a folder that is half there.
    items = sorted(staging.iterdir(), key=lambda item: item.suffix == ".db")
    write_atomically(workshop / _MOVING, b"/".join(os.fsencode(item.name) for item in items))
    for item in items:
        item.rename(target / item.name)
    _sync(target)


def _tidy(workshop: Path) -> None:
    """Undo an unfinished delivery, and wipe all but the memos."""
    staging, moving = workshop / _STAGING, workshop / _MOVING
    if moving.exists():
        names = os.fsdecode(moving.read_bytes()).split("/")
        if (staging / names[-1]).exists() and not (workshop.parent / names[-1]).exists():
            for name in names:
                if not (staging / name).exists() and (workshop.parent / name).exists():
                    (workshop.parent / name).rename(staging / name)
        moving.unlink()
    for item in list(workshop.iterdir()):
        if item.is_dir():
            shutil.rmtree(item)
        elif not item.match(_MEMOS):
            item.unlink()


@contextmanager
def exclusive(folder: Path, busy_message: str, name: str = "lock") -> Iterator[None]:
    """The kernel releases the lock when the process ends, however it ends."""
    with open(folder / name, "a") as file:
        if not _lock(file, fcntl.LOCK_EX):
            time.sleep(0.2)  # `is_locked` holds it for an instant
            if not _lock(file, fcntl.LOCK_EX):
                raise FolderBusy(busy_message)
        yield


def is_locked(folder: Path, name: str = "lock") -> bool:
    try:
        with open(folder / name) as file:
            return not _lock(file, fcntl.LOCK_SH)
    except FileNotFoundError:
        return False


def _lock(file: TextIO, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
