"""What detection remembers: the latest flows that it reported, and how far it has read each log.

It has a database of its own, so that detection never waits for the agent. Losing it loses no row.
"""

import itertools
from collections.abc import Callable, Iterable
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct

from edge_sdk.common.readers.tail import Cursor
from edge_sdk.common.storage.database import Database, Records
from edge_sdk.store.rows import MOST_VALUES
from protocol.arrays import Mask
from protocol.errors import NotFound, RescindError, StorageFault
from protocol.model.encoder import Flows
from protocol.origins import Place

FORMAT = 1
DATABASE = "detect.db"
MOST_FLOWS = 100_000
_SCHEMA = """
CREATE TABLE IF NOT EXISTS flows (key INTEGER PRIMARY KEY, record BLOB);
CREATE TABLE IF NOT EXISTS cursors (key PRIMARY KEY, record BLOB)
"""


Screen = Callable[[Flows], tuple[Mask, Flows]]  # which may be remembered, and what of those


class _Page(Struct, frozen=True):
    """Filed under the count of all flows so far."""

    ids: list[str]
    numbers: bytes
    words: list[list[str]]
    places: list[Place] = []


class Journal:
    def __init__(self, folder: Path) -> None:
        self.database = Database(folder / DATABASE, FORMAT, _SCHEMA)
        self.database.execute("PRAGMA synchronous = NORMAL")  # spares a memory card
        self.cursors = Records(self.database, "cursors", list[Cursor])
        self._pages = Records(self.database, "flows", _Page)

    def remember(self, ids: list[str], flows: Flows, screen: Screen) -> None:
        most = min(MOST_FLOWS, MOST_VALUES // flows.numbers.shape[1])
        with self.database.transaction():  # which an erasure waits for, before it empties this
            kept, flows = screen(flows)
            if not (ids := list(itertools.compress(ids, kept))):
                return
            numbers, count = flows.numbers.astype("<f4").tobytes(), self._pages.next_number() - 1
            places = [] if flows.places is None else flows.places.tolist()
            self._pages[count + len(ids)] = _Page(ids, numbers, flows.words.tolist(), places)
            self.database.execute("DELETE FROM flows WHERE key <= ?", count + len(ids) - most)

    def recall(self, ids: Iterable[str]) -> Flows:
        wanted, found = dict.fromkeys(each.strip().lower() for each in ids), dict[str, Flows]()
        for (record,) in itertools.chain.from_iterable(self._records()):
            page = msgspec.msgpack.decode(record, type=_Page)
            for place in (place for place, each in enumerate(page.ids) if each in wanted):
                numbers = np.frombuffer(page.numbers, "<f4").reshape(len(page.ids), -1)[[place]]
                words, blank = np.array([page.words[place]], object), np.array([""], object)
                seen = np.array([page.places[place]], object) if page.places else None
                found[page.ids[place]] = Flows(numbers, words, blank, seen)
        if missing := [each for each in wanted if each not in found]:
            raise NotFound(
                f"{missing[0][:40]!r} is not the id of a flow that `detect` has printed lately; "
                "nothing was labelled, so check it, or run `detect` on that flow's file again"
            )
        return Flows.concatenate(list(found.values()))

    def _records(self) -> Iterable[list[tuple[bytes]]]:
        for (key,) in self.database.execute("SELECT key FROM flows"):
            yield self.database.execute("SELECT record FROM flows WHERE key = ?", key)


def forget_flows(folder: Path) -> None:
    """All of them, since any may be a copy of a row that has to go."""
    if not (folder / DATABASE).exists():
        return
    try:
        database = Journal(folder).database
        database.execute("DELETE FROM flows")
        database.scrub()
        database.close()
    except StorageFault:
        raise
    except RescindError:  # it is damaged
        for file in folder.glob(f"{DATABASE}*"):
            file.unlink()
