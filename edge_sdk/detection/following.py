"""Flows from a log that is still being written, or from standard input."""

import copy
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.following.generations import series_of
from edge_sdk.common.readers.following.pieces import Pieces
from edge_sdk.common.readers.following.tail import Pipe, Tail
from edge_sdk.common.readers.lines import OnBadRow
from edge_sdk.common.storage.files import StrPath, exclusive
from edge_sdk.store.activity import FOLLOWER_LOCK
from edge_sdk.store.journal import Journal
from protocol.crypto.keys import sha256
from protocol.errors import InvalidInput, StorageFault
from protocol.model.encoder import Schema

STANDARD_INPUT = "-"
_POLL_SECONDS = 0.2

log = logging.getLogger("rescind.device")


class Follower:
    """Its user takes a `bookmark` and saves it once all flows so far are reported.

    So a crash repeats flows, and loses none. Each `purpose` has a place of its own in a log.
    """

    def __init__(
        self, file: StrPath, folder: Path, journal: Journal | None, purpose: str = ""
    ) -> None:
        self._path = None if os.fspath(file) == STANDARD_INPUT else Path(file)
        series = series_of(self._path.absolute()) if self._path else STANDARD_INPUT
        self.key = sha256(os.fsencode(f"{series}{purpose}")).hex()[:16]
        self._folder, self._journal = folder, journal
        self._tail: Tail | None = None
        self._marked: object = None

    def polls(
        self, schema: Schema, stop: threading.Event, on_bad_row: OnBadRow
    ) -> Iterator[Iterable[Batch]]:
        """What is new, a few times a second at least. Each must be read before the next."""
        if schema.shape:
            raise InvalidInput("this fleet takes .npz files of arrays, which cannot be followed")
        if self._path:
            return self._from_log(self._path, schema, stop, on_bad_row)
        return _from_standard_input(schema, stop, on_bad_row)

    def bookmark(self) -> Callable[[], None] | None:
        """The call that saves its present place, if that is new."""
        if not ((journal := self._journal) and self._tail):
            return None
        state = [(each.inode, each.offset, each.last, each.done) for each in self._tail.cursors]
        if state == self._marked:
            return None
        cursors, self._marked = copy.deepcopy(self._tail.cursors), state

        def save() -> None:
            try:
                journal.cursors[self.key] = cursors
            except StorageFault as fault:  # a full disk must not stop detection
                log.debug("%s", fault)
                self._marked = None

        return save

    def _from_log(
        self, path: Path, schema: Schema, stop: threading.Event, on_bad_row: OnBadRow
    ) -> Iterator[Iterable[Batch]]:
        cursors = self._journal.cursors.get(self.key) if self._journal else None
        # zeekctl takes its folder away while Zeek is stopped.
        if path.suffix.lower() == ".gz" or not (path.parent.is_dir() or cursors):
            raise InvalidInput(f"cannot follow {path}; give a plain log in a folder that exists")
        with ExitStack() as stack:
            if self._journal:  # without one, it has no place that another could disturb
                busy = f"{path} is being followed already; stop that first"
                stack.enter_context(exclusive(self._folder, busy, FOLLOWER_LOCK + self.key))
            tail = self._tail = stack.enter_context(closing(Tail(path, cursors)))
            if tail.is_waiting:
                log.warning("waiting for %s to appear", path)
            reader = Pieces(schema, on_bad_row, tail)
            while not stop.is_set():
                before = [each.offset for each in tail.cursors]
                yield chain.from_iterable(map(reader.batches, tail.poll()))
                if before == [each.offset for each in tail.cursors]:
                    stop.wait(_POLL_SECONDS)
            reader.conclude(str(path))


def _from_standard_input(
    schema: Schema, stop: threading.Event, on_bad_row: OnBadRow
) -> Iterator[Iterable[Batch]]:
    pipe, reader = Pipe(sys.stdin.fileno(), "standard input"), Pieces(schema, on_bad_row)
    while not (pipe.ended or stop.is_set()):
        yield chain.from_iterable(map(reader.batches, pipe.poll(_POLL_SECONDS)))
    reader.conclude("standard input")
