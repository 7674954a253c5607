"""Flows from a log that is still being written, or from standard input."""

import itertools
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from edge_sdk.common.readers.flows import Batch, batches, header_score
from edge_sdk.common.readers.formats import table_of
from edge_sdk.common.readers.lines import OnBadRow, lines_in, sound
from edge_sdk.common.readers.tail import Piece, Pipe, Tail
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
    pipe = Pipe(sys.stdin.fileno(), "standard input")
    while not (pipe.ended or stop.is_set()):
        for piece in pipe.poll(_POLL_SECONDS):
            yield from _batches(piece, schema, on_bad_row)


def from_log(
    path: Path,
    schema: Schema,
    folder: Path,
    journal: Journal | None,
    stop: threading.Event,
    on_bad_row: OnBadRow,
) -> Iterator[Batch]:
    """A place is saved once its flows have been taken, so a crash repeats and never loses."""
    if path.suffix.lower() == ".gz" or not (path.is_file() or path.parent.is_dir()):
        raise InvalidInput(f"cannot follow {path}; give a plain log in a folder that exists")
    if not path.exists():
        log.warning("waiting for %s to appear", path)
    key = sha256(os.fsencode(path.absolute())).hex()[:16]
    with (
        exclusive(folder, f"{path} is being followed already; stop that first", f".follow-{key}"),
        closing(Tail(path, journal.cursors.get(key) if journal else None)) as tail,
    ):
        saved = None
        while not stop.is_set():
            moved = False
            for piece in tail.poll():
                moved = True
                yield from _batches(piece, schema, on_bad_row)
            if journal and (state := [(c.inode, c.offset, c.last) for c in tail.cursors]) != saved:
                try:
                    journal.cursors[key], saved = tail.cursors, state
                except StorageFault as fault:  # a full disk must not stop detection
                    log.debug("%s", fault)
            stop.wait(0 if moved else _POLL_SECONDS)


def _batches(piece: Piece, schema: Schema, on_bad_row: OnBadRow) -> Iterator[Batch]:
    cursor, texts = piece.cursor, lines_in(piece.data)
    lines = list(sound(piece.source, enumerate(texts, cursor.lines + 1), on_bad_row))
    cursor.lines += len(texts)
    if any(text.strip() for _, text in lines):
        headed = itertools.chain(((0, text) for text in cursor.heading), lines)
        table = table_of(piece.source, headed, header_score(schema), schema.columns, on_bad_row)
        yield from batches(table, schema, on_bad_row)
        cursor.heading = table.heading
