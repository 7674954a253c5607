"""Write alerts and findings as lines of JSON: as they are, or in Elastic Common Schema."""

import ipaddress
import logging
import os
import sys
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from edge_sdk.common.readers.origins import in_utc
from edge_sdk.detection.answers import Detection
from edge_sdk.detection.findings import Finding
from protocol.errors import StorageFault
from protocol.origins import EPOCH, address, time_of
from protocol.release import RELEASE

Format = Literal["json", "ecs"]

ECS_VERSION = "9.4.0"
_LINES_AT_ONCE = 512
_SEVERITIES = {"low": 21, "medium": 47, "high": 73}  # as Elastic's own rules score them

log = logging.getLogger("rescind.device")


class Output:
    """Appends to a file, or without one prints. A `live` one writes each line out at once."""

    def __init__(self, path: Path | None, form: Format, *, live: bool) -> None:
        self._path, self._is_ecs, self._is_live = path, form == "ecs", live
        self._file = self._opened(path) if path else sys.stdout.buffer
        self._encoder, self._is_failing = msgspec.json.Encoder(), False
        self._waiting: list[object] = []

    def write(self, record: Detection | Finding) -> None:
        self._waiting.append(as_ecs(record) if self._is_ecs else record)
        if self._path and self._is_live:
            self._append(self._path, self._lines(), record)
        elif self._is_live or len(self._waiting) >= _LINES_AT_ONCE:
            self._flush()

    def close(self) -> None:
        self._flush()
        if self._path:
            self._file.close()

    def _flush(self) -> None:
        if self._waiting:
            self._file.write(self._lines())
            self._file.flush()

    def _lines(self) -> bytes:
        waiting, self._waiting = self._waiting, []
        return self._encoder.encode_lines(waiting)

    def _append(self, path: Path, line: bytes, record: Detection | Finding) -> None:
        """To the file that has the name now, since the last may have been rotated away."""
        try:
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(self._file.fileno()))):
                self._file, rotated = self._opened(path), self._file
                rotated.close()
            # A full disk may have cut the last line short.
            line = b"\n" + line if self._is_failing else line
            if self._file.write(line) < len(line):
                raise StorageFault("its disk is full")
            if isinstance(record, Finding):
                with suppress(OSError):  # a pipe or a terminal cannot be synced
                    os.fsync(self._file.fileno())
            self._is_failing = False
        except (OSError, StorageFault) as error:
            if isinstance(record, Finding):
                log.error("cannot write to %s (%s): %s %s", path, error, record.id, record.summary)
            elif not self._is_failing:
                log.error("cannot write to %s, so alerts are lost: %s", path, error)
            self._is_failing = True

    def _opened(self, path: Path) -> BinaryIO:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)
        except OSError as error:
            raise StorageFault(f"cannot write {path}: {error.strerror}; check --output") from error
        return open(descriptor, "ab", buffering=0 if self._is_live else -1)


def as_ecs(record: Detection | Finding) -> dict[str, Any]:
    """What the schema has no field for is under `rescind`. A finding has one example's flow."""
    document: dict[str, Any]
    if isinstance(record, Finding):
        flow = record.examples[0]
        event = {"id": record.id, "start": record.first_time, "end": record.last_time}
        document = {
            "@timestamp": record.last_time,
            "message": record.summary,
            "event": event
            | {"dataset": "rescind.finding", "severity": _SEVERITIES[record.severity]},
            "host": {"ip": record.host and [record.host]},
            "rule": {"name": record.kind, "version": flow.model},
        }
        examples = [_plain(each) | {"community_id": community_id(each)} for each in record.examples]
        own = _plain(record) | {"examples": examples}
    else:
        flow, when = record, time_of(record.time or "")
        moment = EPOCH + timedelta(microseconds=when) if when else datetime.now(timezone.utc)
        document = {
            "@timestamp": in_utc(moment),
            "event": {"dataset": "rescind.alert"},
            "rule": {"name": record.label, "version": record.model},
        }
        own = _plain(record)
    document["event"] |= {
        "kind": "alert" if flow.alert else "event",
        "category": ["intrusion_detection", "network"],
        "type": ["info"],
        "module": "rescind",
    }
    transport = None if flow.protocol == "other" else flow.protocol
    document |= {
        "ecs": {"version": ECS_VERSION},
        "observer": {"name": flow.device, "product": "Rescind", "type": "ids", "version": RELEASE},
        "source": {"ip": _ip(flow.src_ip), "port": flow.src_port or None},
        "destination": {"ip": _ip(flow.dest_ip), "port": flow.dest_port or None},
        "network": {"transport": transport, "community_id": community_id(flow)},
    }
    return _filled(document) | {"rescind": own}


def community_id(flow: Detection) -> str | None:
    """For TCP and UDP. An ICMP flow's needs the message's type, which is not kept."""
    import communityid

    makers = {"tcp": communityid.FlowTuple.make_tcp, "udp": communityid.FlowTuple.make_udp}
    source, destination, ports = (
        _ip(flow.src_ip),
        _ip(flow.dest_ip),
        (flow.src_port, flow.dest_port),
    )
    if not (source and destination and flow.protocol in makers) or None in ports:
        return None
    return str(communityid.CommunityID().calc(makers[flow.protocol](source, destination, *ports)))


def _ip(text: str | None) -> str | None:
    """A SIEM refuses the whole line for an address that is none."""
    return str(ipaddress.ip_address(packed)) if (packed := address(text or "")) else None


def _plain(record: Detection | Finding) -> dict[str, Any]:
    """A reason's value may be a number or a word, and an index takes one type for each field."""
    fields: dict[str, Any] = msgspec.to_builtins(record)
    for reason in fields.get("because", ()):
        reason["value"] = str(reason["value"])
    return fields


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    inner = ((k, _filled(v) if isinstance(v, dict) else v) for k, v in fields.items())
    return {name: value for name, value in inner if value not in (None, {})}
