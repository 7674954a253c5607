"""Whether a device is detecting. Any process may be, so they tell each other through files."""

import time
from contextlib import suppress
from pathlib import Path

from edge_sdk.common.storage.files import is_locked

FOLLOWER_LOCK = ".follow-"  # begins the name of one
_LAST_FLOW = "last-flow"


def note_flow(folder: Path) -> None:
    with suppress(OSError):
        (folder / _LAST_FLOW).touch()


def idle_seconds(folder: Path) -> int | None:
    """None if it has never read a flow."""
    try:
        return max(0, int(time.time() - (folder / _LAST_FLOW).stat().st_mtime))
    except FileNotFoundError:
        return None


def is_following(folder: Path) -> bool:
    return any(is_locked(folder, lock.name) for lock in folder.glob(f"{FOLLOWER_LOCK}*"))
