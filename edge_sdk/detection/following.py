"""Flows from a log that is still being written, or from standard input."""

import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.following.pieces import Pieces
from edge_sdk.common.readers.following.tail import Pipe, Tail
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.storage.files import exclusive
from edge_sdk.store.journal import Journal
from protocol.crypto.keys import sha256
from protocol.errors import InvalidInput, StorageFault
from protocol.model.encoder import Schema

STANDARD_INPUT = "-"
_POLL_SECONDS = 0.2

log = logging.getLogger("rescind.device")


def from_standard_input(
    schema: Schema, stop: threading.Event, on_bad_row: OnBadRow
) -> Iterator[Batch]:
    pipe, reader = Pipe(sys.stdin.fileno(), "standard input"), Pieces(schema, on_bad_row)
    while not (pipe.ended or stop.is_set()):
        for piece in pipe.poll(_POLL_SECONDS):
            yield from reader.batches(piece)
    reader.conclude("standard input")


def from_log(
    path: Path,
    schema: Schema,
    folder: Path,
    journal: Journal | None,
    stop: threading.Event,
    on_bad_row: OnBadRow,
) -> Iterator[Batch]:
    """A place is saved once its flows have been taken, so a crash repeats and never loses."""
    key = sha256(os.fsencode(path.absolute())).hex()[:16]
    cursors = journal.cursors.get(key) if journal else None
    # zeekctl takes its folder away while Zeek is stopped.
    if path.suffix.lower() == ".gz" or not (path.parent.is_dir() or cursors):
        raise InvalidInput(f"cannot follow {path}; give a plain log in a folder that exists")
    if not path.exists():
        log.warning("waiting for %s to appear", path)
    with (
        exclusive(folder, f"{path} is being followed already; stop that first", f".follow-{key}"),
        closing(Tail(path, cursors)) as tail,
    ):
        reader, saved = Pieces(schema, on_bad_row, tail), None
        while not stop.is_set():
            moved = False
            for piece in tail.poll():
                moved = True
                yield from reader.batches(piece)
            state = [(each.inode, each.offset, each.last, each.done) for each in tail.cursors]
            if journal and state != saved:
                try:
                    journal.cursors[key], saved = tail.cursors, state
                except StorageFault as fault:  # a full disk must not stop detection
                    log.debug("%s", fault)
            stop.wait(0 if moved else _POLL_SECONDS)
        reader.conclude(str(path))
