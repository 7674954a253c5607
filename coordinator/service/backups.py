"""A backup is a copy of the fleet's database, which holds all of its state."""

import os
from collections.abc import Iterable
from pathlib import Path

from coordinator.fleet import bans
from coordinator.store.folder import Store
from edge_sdk.common.storage.files import put_in_place
from protocol.errors import InvalidInput, NotFound, WrongState


def receipt_files(paths: Iterable[Path]) -> list[Path]:
    """Each path is a receipt, or a folder of them."""
    return [file for path in paths for file in (path.glob("*.json") if path.is_dir() else [path])]


def write(store: Store, file: Path) -> None:
    if file.exists():
        raise WrongState(f"{file} exists already; choose another name")
    if store.folder.resolve() in file.resolve().parents:
        raise InvalidInput(
            "a backup keeps data that is deleted later, so it cannot lie in the fleet's folder"
        )
    if not file.parent.is_dir():
        raise NotFound(f"there is no folder {file.parent}; create it first")
    if not store.database.read_only:
        bans.record(store)
    unfinished = file.resolve().with_name(f".{file.name}.new")
    try:
        unfinished.unlink(missing_ok=True)
        unfinished.touch(mode=0o600)
        store.database.execute("VACUUM INTO CAST(? AS TEXT)", os.fsencode(unfinished))
        put_in_place(unfinished, file)
    finally:
        unfinished.unlink(missing_ok=True)
