"""Suricata's alerts, by the id of the flow that raised them."""

import logging
import math
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from edge_sdk.common.readers.lines import BadRow, OnBadRow, lines_of, open_bytes
from edge_sdk.common.readers.tables.cells import text
from edge_sdk.common.storage.database import temporary_database
from edge_sdk.common.storage.files import StrPath
from protocol.errors import InvalidInput

_WITHOUT_CLASSTYPE = "Unclassified"
_WITH_FLOOR = re.compile(r"(.+):([0-9]{1,3})", re.DOTALL)

log = logging.getLogger("rescind.readers")


class _Alert(Struct):
    category: str = ""
    severity: int = 3  # 1 is the worst


class _Event(Struct):
    event_type: str
    flow_id: int | None = None
    alert: _Alert | None = None
    src_ip: str = ""
    dest_ip: str = ""
    direction: str = ""  # of the packet that raised it


_EVENT = msgspec.json.Decoder(_Event)


class Alerts:
    """Kept in a temporary file, since a day's alerts need not fit in a gateway's memory."""

    def __init__(self, index: sqlite3.Connection) -> None:
        self._index = index
        self.doubted = 0  # flows, by `doubts`

    def category(self, flow_id: str) -> str | None:
        """Of the flow's most severe alert: empty if all are below their floor, None without one."""
        query = "SELECT category FROM alerts WHERE flow = ? ORDER BY category = '', severity, 1"
        found = self._index.execute(query, [flow_id]).fetchone()
        return str(found[0]) if found else None

    def doubts(self, source: str) -> bool:
        """Whether a host began any flow that raised one. A rule may report one in a thousand."""
        query = "SELECT 1 FROM alerts WHERE source = ? AND category != '' LIMIT 1"
        is_alerting = bool(source and self._index.execute(query, [source]).fetchone())
        self.doubted += is_alerting
        return is_alerting


@contextmanager
def read_alerts(files: Sequence[StrPath], on_bad_row: OnBadRow) -> Iterator[Alerts | None]:
    """`eve.json:2` counts only the alerts of severity 1 and 2."""
    if not files:
        yield None
        return
    with temporary_database() as index:
        index.execute("CREATE TABLE alerts (flow TEXT, severity REAL, category TEXT, source)")
        for file in files:
            index.executemany("INSERT INTO alerts VALUES (?, ?, ?, ?)", _alerts(file, on_bad_row))
        index.execute("CREATE INDEX by_flow ON alerts (flow)")
        index.execute("CREATE INDEX by_source ON alerts (source) WHERE category != ''")
        yield (alerts := Alerts(index))
        if alerts.doubted:
            log.warning(
                "%s flows were left out: they raised no alert, but other flows of their source did",
                f"{alerts.doubted:,}",
            )


def _alerts(file: StrPath, on_bad_row: OnBadRow) -> Iterator[tuple[str, float, str, str]]:
    file, floor = _and_floor(os.fspath(file))
    with open_bytes(file) as opened:
        for number, line in lines_of(file, opened, on_bad_row):
            try:
                event = _EVENT.decode(line) if line.strip() else _Event("")
                if event.event_type == "alert" and event.alert and event.flow_id is not None:
                    category = text(event.alert.category) or _WITHOUT_CLASSTYPE
                    severity = float(event.alert.severity)
                    source = event.dest_ip if event.direction == "to_client" else event.src_ip
                    yield (
                        str(event.flow_id),
                        severity,
                        category if severity <= floor else "",
                        source,
                    )
            except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
                on_bad_row(BadRow.at(file, number, f"it is no EVE event ({error})"))


def _and_floor(given: str) -> tuple[str, float]:
    if Path(given).exists() or not (found := _WITH_FLOOR.fullmatch(given)):
        return given, math.inf
    if not int(found[2]):
        raise InvalidInput(f"no alert is as severe as {given} asks; the worst have severity 1")
    return found[1], int(found[2])
