"""Zeek's `conn.log`: its records under any spelling of their fields, and its form with tabs."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from edge_sdk.common.readers.cells import number, text
from edge_sdk.common.readers.connections import (
    FIN,
    RST,
    SYN,
    Connection,
    Count,
    Log,
    Port,
    protocol_and_ports,
)
from edge_sdk.common.readers.lines import BadRow, Line
from edge_sdk.common.readers.origins import Origin, in_utc
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.table import Table, fold
from protocol.errors import InvalidInput
from protocol.origins import moment

_COUNTS = ("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes")
_ALWAYS_SET = ("id.orig_p", "id.resp_p", "proto", *_COUNTS)
_NEEDED = (*_ALWAYS_SET, "service", "duration", "history")
_LABELS = ("detailed_label", "label", "class", "attack", "category")
_UNSET = frozenset({"-", "", "(empty)"})
_HISTORY = {"s": SYN, "h": SYN, "q": SYN, "f": FIN, "r": RST, "i": FIN | RST}
# What `zeek-cut` prints when it is given no field: these, and later versions' additions.
_STOCK = (
    "ts", "uid", "id.orig_h", "id.orig_p", "id.resp_h", "id.resp_p", "proto", "service", "duration",
    "orig_bytes", "resp_bytes", "conn_state", "local_orig", "local_resp", "missed_bytes", "history",
    *_COUNTS, "tunnel_parents",
)  # fmt: skip
_STOCK_ROW = re.compile(
    r"([^\t]*\t){6}(tcp|udp|icmp|unknown_transport)\t([^\t]*\t){4}[A-Z0-3]{2,6}\t([-TF]\t){2}"
    r"[^\t]*\t[^\t]*(\t\d+){4}\t"
)
_SETTING = re.compile(r"#(separator|fields|unset_field|empty_field)\W")
_ESCAPE = re.compile(r"\\x([0-9a-fA-F]{2})")


class _Record(Struct, rename=lambda name: name.replace("id_", "id.")):
    id_orig_p: Port
    id_resp_p: Port
    proto: str
    orig_pkts: Count
    resp_pkts: Count
    orig_ip_bytes: Count
    resp_ip_bytes: Count
    ts: Any = ""
    uid: str = ""
    id_orig_h: str = ""
    id_resp_h: str = ""
    conn_state: str = ""
    service: str | list[str] = ""
    duration: float = 0.0
    history: str = ""


_FIELDS = {each.name: each.encode_name for each in msgspec.structs.fields(_Record)}
_NUMBERS = ("id.orig_p", "id.resp_p", "duration", *_COUNTS)


class Fields:
    """Where a record has each field: under which key, or at which place."""

    def __init__(self, places: Iterable[tuple[str, Any]], label: str) -> None:
        found = {_plain(name): place for name, place in places}
        self._places = {field: found[name] for name, field in _FIELDS.items() if name in found}
        labels = _LABELS if _plain(label) == "label" else (_plain(label), *_LABELS)
        self._labels = [found[name] for name in labels if name in found]

    def lacks(self, wanted: Sequence[str] = _NEEDED) -> list[str]:
        return [field for field in wanted if field not in self._places]

    def label(self, values: Any, unset: Set[str] = _UNSET) -> str | None:
        for place in self._labels:
            if values[place] is not None and (label := text(str(values[place]))) not in unset:
                return label
        return "" if self._labels else None

    def connection(self, values: Any, unset: Set[str] = _UNSET) -> Connection:
        """Of a row's cells or a record. Raises `ValueError` for a missing or wrong field."""
        if isinstance(values, list):
            places = self._places.items()
            given = {name: x for name, place in places if (x := values[place].strip()) not in unset}
        else:
            given = {name: values[place] for name, place in self._places.items()}
        try:
            record = msgspec.convert(given, _Record, strict=False)
        except msgspec.ValidationError:
            record = msgspec.convert(_respelled(given), _Record, strict=False)
        protocol, ports = protocol_and_ports(record.proto, record.id_orig_p, record.id_resp_p)
        history, service = record.history, record.service
        if protocol == "tcp" and not history and record.conn_state not in ("", "OTH"):
            raise ValueError("it lacks the field 'history'")
        sent, answered = _flags_in(history)
        ends = record.id_orig_h, str(ports[0]), record.id_resp_h, str(ports[1])
        return Connection(
            Origin(_time(record.ts), *ends, record.uid),
            protocol,
            ports,
            record.duration,
            (record.orig_pkts, record.orig_ip_bytes, sent),
            (record.resp_pkts, record.resp_ip_bytes, answered),
            service if isinstance(service, str) else ",".join(service),
            opened="S" in history,
            turned="^" in history and "S" not in history,
            label=self.label(values, unset) if self._labels else None,
        )


@lru_cache(256)
def fields_under(keys: tuple[str, ...], label: str) -> Fields:
    return Fields(((str(key), key) for key in keys), label)


def flattened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some collectors nest the four fields of `id`."""
    if isinstance(ends := record.get("id"), dict):
        return {**record, **{f"id.{name}": value for name, value in ends.items()}}
    return record


def has_heading(top: list[Line]) -> bool:
    return any(line.startswith(("#separator ", "#fields\t")) for _, line in top)


def is_stock(top: list[Line]) -> bool:
    """Rows without a heading, of which the first may have lost its beginning."""
    filled = [line for _, line in top if line.strip()]
    return any(map(_STOCK_ROW.match, filled[:2]))


def is_meant(names: Sequence[str]) -> bool:
    """Whether these are Zeek's fields, though some may be missing."""
    fields = _columns(names, "")
    return not fields.lacks(["conn_state"]) or 2 * len(fields.lacks()) < len(_NEEDED)


def is_complete(names: Sequence[str]) -> bool:
    return not _columns(names, "").lacks()


def field_score(cells: list[str]) -> int:
    return len(_FIELDS.keys() & set(map(_plain, cells)))


def from_table(table: Table, reading: Reading) -> Log:
    """As from `zeek-cut -m`, or a spreadsheet."""
    fields = _checked(table.name, table.header, reading)

    def rows() -> Iterator[tuple[int, Connection]]:
        for line, cells in table.rows:
            try:
                yield line, fields.connection(_fitted(cells, len(table.header)))
            except (ValueError, OverflowError) as error:
                reading.on_bad_row(BadRow.at(table.name, line, error))

    return Log(table.name, rows(), table.heading)


def from_lines(name: str, lines: Iterable[Line], reading: Reading) -> Log:
    """Joined logs repeat their heading, and may change it."""
    heading = ["#separator \\x09"]

    def rows() -> Iterator[tuple[int, Connection]]:
        said = {"separator": heading[0]}
        separator, unset, width, stock = "\t", set(_UNSET), 0, _columns(_STOCK, "")
        fields: Fields | None = None
        for line, row in lines:
            row = row.rstrip("\r\n")
            if row[:1] == "#" and (setting := _SETTING.match(row)):
                key, value = setting[1], row[setting.end() :]
                said[key] = row
                heading[:] = said.values()
                if key == "separator":
                    separator = _ESCAPE.sub(lambda x: chr(int(x[1], 16)), value.strip()) or "\t"
                elif key == "fields":
                    names = value.split(separator)
                    names = _labels_apart(names) if "label" in names[-1].lower() else names
                    fields, width = _checked(name, names, reading), len(names)
                else:
                    unset.add(value)
            elif row.strip() and not row.startswith("#"):
                try:
                    if fields:
                        cells = row.split(separator)
                        cells = _labels_apart(cells) if len(cells) < width else cells
                        found = fields.connection(_fitted(cells, width), unset)
                    elif _STOCK_ROW.match(row):
                        found = stock.connection(row.split("\t"))
                    else:
                        raise ValueError("no #fields line comes before it")
                except (ValueError, OverflowError) as error:
                    reading.on_bad_row(BadRow.at(name, line, error))
                else:
                    yield line, found

    return Log(name, rows(), heading)


def _labels_apart(cells: list[str]) -> list[str]:
    """IoT-23 appends them with spaces."""
    return [*cells[:-1], *cells[-1].split()]


def _fitted(cells: list[str], width: int) -> list[str]:
    if len(cells) != width and (len(cells) < width or any(map(str.strip, cells[width:]))):
        raise ValueError(f"it has {len(cells)} cells where the header names {width}")
    return cells


def _columns(names: Sequence[str], label: str) -> Fields:
    return Fields(((name, place) for place, name in enumerate(names) if name.strip()), label)


def _checked(source: str, names: Sequence[str], reading: Reading) -> Fields:
    if missing := (fields := _columns(names, reading.label)).lacks():
        raise InvalidInput(f"{source} {_lacking(missing)}; give Zeek's conn.log with those in it")
    return fields


def _lacking(missing: list[str]) -> str:
    return f"lacks the field{'s' * (len(missing) > 1)} {', '.join(map(repr, missing))}"


def _respelled(given: dict[str, Any]) -> dict[str, Any]:
    given = {name: x for name, x in given.items() if x is not None and str(x).strip() not in _UNSET}
    if missing := [field for field in _ALWAYS_SET if field not in given]:
        raise ValueError(f"it {_lacking(missing)}")
    for name in given.keys() & _NUMBERS:
        try:
            given[name] = number(str(given[name]), ",")
        except ValueError:
            raise ValueError(f"{str(given[name])[:40]!r} in {name!r} is not a number") from None
    return given


@lru_cache(1024)
def _plain(name: str) -> str:
    """`id.orig_h`, under any `Log::default_scope_sep`."""
    return re.sub(r"[\W_]+", "_", fold(name))


@lru_cache(4096)
def _flags_in(history: str) -> tuple[int, int]:
    """Zeek writes the originator's packets as capitals."""
    flags = [0, 0]
    for letter in history:
        flags[letter.islower()] |= _HISTORY.get(letter.lower(), 0)
    return flags[0], flags[1]


def _time(written: Any) -> str:
    """In UTC. It is no feature, so one that cannot be read stays as it is."""
    try:
        seconds = float(written)
        while 1e11 < seconds < 1e20:  # milliseconds, or finer
            seconds /= 1000
        when: datetime | None = datetime.fromtimestamp(seconds, timezone.utc)
    except (TypeError, ValueError, OverflowError, OSError):
        when = moment(str(written))
    return in_utc(when) if when else str(written)
