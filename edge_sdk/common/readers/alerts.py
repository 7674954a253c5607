"""Suricata's alerts, by the id of the flow that raised them."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from msgspec import Struct

from edge_sdk.common.readers.flows import text
from edge_sdk.common.readers.lines import BadRow, OnBadRow, open_lines
from edge_sdk.common.storage.database import temporary_database
from edge_sdk.common.storage.files import StrPath

_WITHOUT_CLASSTYPE = "Unclassified"


class _Alert(Struct):
    category: str = ""
    severity: int = 3  # 1 is the worst


class _Event(Struct):
    event_type: str
    flow_id: int | None = None
    alert: _Alert | None = None


_EVENT = msgspec.json.Decoder(_Event)


class Alerts:
    """Kept in a temporary file, since a day's alerts need not fit in a gateway's memory."""

    def __init__(self, index: sqlite3.Connection) -> None:
        self._index = index

    def category(self, flow_id: str) -> str | None:
        """Of the flow's most severe alert."""
        query = "SELECT category FROM alerts WHERE flow = ? ORDER BY severity, category LIMIT 1"
        found = self._index.execute(query, [flow_id]).fetchone()
        return str(found[0]) if found else None


@contextmanager
def read_alerts(files: Sequence[StrPath], on_bad_row: OnBadRow) -> Iterator[Alerts | None]:
    if not files:
        yield None
        return
    with temporary_database() as index:
        index.execute("CREATE TABLE alerts (flow TEXT, severity REAL, category TEXT)")
        for file in files:
            index.executemany("INSERT INTO alerts VALUES (?, ?, ?)", _alerts(file, on_bad_row))
        index.execute("CREATE INDEX by_flow ON alerts (flow)")
        yield Alerts(index)


def _alerts(file: StrPath, on_bad_row: OnBadRow) -> Iterator[tuple[str, float, str]]:
    with open_lines(file, on_bad_row) as lines:
        for number, line in lines:
            try:
                event = _EVENT.decode(line) if line.strip() else _Event("")
                if event.event_type == "alert" and event.alert and event.flow_id is not None:
                    category = text(event.alert.category) or _WITHOUT_CLASSTYPE
                    yield str(event.flow_id), float(event.alert.severity), category
            except (ValueError, OverflowError, RecursionError) as error:
                on_bad_row(BadRow.at(str(file), number, f"it is no EVE event ({error})"))
