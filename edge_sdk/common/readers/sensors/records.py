"""Records of either sensor: as lines of JSON, or as a program holds them."""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import msgspec

from edge_sdk.common.readers.lines import BadRow, Line, in_batches
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.sensors import zeek_fields
from edge_sdk.common.readers.sensors.connections import Connection, Connections, Log, gathered
from edge_sdk.common.readers.sensors.suricata import Events

FAULTS = (msgspec.DecodeError, ValueError, OverflowError, RecursionError)
_HEADING = '{"heading": true}'  # shows later pieces of a log for JSON, whatever they hold
_RECORD = msgspec.json.Decoder(dict[str, Any])


class _Kind(msgspec.Struct):
    event_type: str = ""


class _Stock(zeek_fields.Record, forbid_unknown_fields=True):
    orig_bytes: Any = None
    resp_bytes: Any = None
    local_orig: Any = None
    local_resp: Any = None
    missed_bytes: Any = None
    tunnel_parents: Any = None
    ip_proto: Any = None
    community_id: Any = None


_KIND, _STOCK = msgspec.json.Decoder(_Kind), msgspec.json.Decoder(_Stock)
_STOCK_FIELDS = zeek_fields.at_places([f.encode_name for f in msgspec.structs.fields(_Stock)], "")


def is_json(top: list[Line]) -> bool:
    return any(
        line.lstrip().startswith(('{"', '{ "', "[{")) or line.strip() == "{" for _, line in top
    )


def is_record(mapping: Mapping[str, object]) -> bool:
    return "event_type" in mapping or "_path" in mapping or _has_zeeks_keys(tuple(mapping))


@lru_cache(256)
def _has_zeeks_keys(keys: tuple[str, ...]) -> bool:
    return zeek_fields.is_meant(list(map(str, keys)))


class Records:
    def __init__(self, reading: Reading) -> None:
        self._reading, self.events = reading, Events(reading)

    def connection(self, record: Mapping[str, Any]) -> Connection | str:
        """Or else the kind of a record that is no flow. Raises `ValueError` for a faulty one."""
        if (kind := record.get("event_type")) not in (None, "flow"):
            return str(kind)
        record = zeek_fields.flattened(record)
        fields = zeek_fields.fields_under(tuple(record), self._reading.label)
        if kind:
            found = self.events.connection(record)
            found.label = fields.label(record)
            return found
        path = str(record.get("_path", "conn"))
        if not path.startswith("conn") and fields.lacks(["conn_state"]):
            return path
        found = fields.connection(record)
        duration, *_, answers, _ = found.measures
        if not duration and answers > 1 and fields.lacks(["duration"]):
            remark = "connections of many packets have no 'duration', which is read as 0"
            self._reading.remarks.note("duration", remark)
        return found


def from_json(name: str, lines: Iterable[Line], reading: Reading) -> Log:
    records = Records(reading)

    def one_by_one(taken: list[Line]) -> Iterator[tuple[int, Connection]]:
        for line, text in taken:
            if not text.strip() or not line:  # a heading is line 0
                continue
            try:
                # Most of an EVE log is other events, and those are cheap to pass over.
                is_other = '"event_type":"' in text and '"event_type":"flow"' not in text
                kind = _KIND.decode(text).event_type if is_other else ""
                found = kind or records.connection(_RECORD.decode(text))
            except FAULTS as error:
                problem = f"it is no Zeek connection or EVE flow on one line of JSON ({error})"
                reading.on_bad_row(BadRow.at(name, line, problem))
                continue
            if isinstance(found, str):
                reading.remarks.pass_over(found)
            else:
                yield line, found

    def batches() -> Iterator[Connections]:
        for taken in in_batches(lines):
            found = _stock_connections(taken)
            yield from [found] if found else gathered(one_by_one(taken))
        records.events.finish()

    return Log(name, batches(), [_HEADING])


def _stock_connections(taken: list[Line]) -> Connections | None:
    """All at once, if each line is a connection as a stock Zeek writes it."""
    lines, texts = zip(*taken, strict=True)
    try:
        rows = list(map(msgspec.structs.astuple, map(_STOCK.decode, texts)))
    except FAULTS:
        return None
    found = _STOCK_FIELDS.connections(lines, dict(enumerate(zip(*rows, strict=True))), {""})
    # One that has answers and no duration is remarked on.
    return None if not found or (found.measures[0] == 0)[found.measures[5] > 1].any() else found
