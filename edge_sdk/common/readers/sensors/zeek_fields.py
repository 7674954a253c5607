"""A Zeek connection's fields under any spelling: one record at a time, or whole columns."""

import re
from collections.abc import Iterable, Mapping, Sequence, Set
from datetime import datetime, timezone
from functools import lru_cache
from itertools import repeat
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from edge_sdk.common.readers.origins import RawOrigin, all_in_utc, in_utc, zipped
from edge_sdk.common.readers.sensors.connections import (
    FIN,
    RST,
    SYN,
    WITH_PORTS,
    Connection,
    Connections,
    Count,
    Port,
    Traits,
    protocol_named,
)
from edge_sdk.common.readers.tables.cells import NUMBER, TEXT, keyword, mapped, number, text
from edge_sdk.common.readers.tables.table import fold
from protocol.origins import lacks_zone, moment

COUNTS = ("orig_pkts", "orig_ip_bytes", "resp_pkts", "resp_ip_bytes")
_WHOLE = ("id.orig_p", "id.resp_p", *COUNTS)
_ALWAYS_SET = ("id.orig_p", "id.resp_p", "proto", *COUNTS)
NEEDED = (*_ALWAYS_SET, "service", "duration", "history")
UNSET = frozenset({"-", "", "(empty)"})
_LABELS = ("detailed_label", "label", "class", "attack", "category")
_HISTORY = {"s": SYN, "h": SYN, "q": SYN, "f": FIN, "r": RST, "i": FIN | RST}
_MOST_SECONDS = 1e11  # since 1970; a larger time is in milliseconds, or finer


class Record(Struct, rename=lambda name: name.replace("id_", "id.")):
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


_FIELDS = {each.name: each.encode_name for each in msgspec.structs.fields(Record)}
_NUMBERS = (*_WHOLE, "duration")


class Fields:
    """Where a record has each field: under which key, or at which place."""

    def __init__(self, places: Iterable[tuple[str, Any]], label: str) -> None:
        found = {_plain(name): place for name, place in places}
        self._places = {field: found[name] for name, field in _FIELDS.items() if name in found}
        labels = _LABELS if _plain(label) == "label" else (_plain(label), *_LABELS)
        self._labels = [found[name] for name in labels if name in found]

    def lacks(self, wanted: Sequence[str] = NEEDED) -> list[str]:
        return [field for field in wanted if field not in self._places]

    def label(self, values: Any, unset: Set[str] = UNSET) -> str | None:
        return _label([values[place] for place in self._labels], unset) if self._labels else None

    def connection(self, values: Any, unset: Set[str] = UNSET) -> Connection:
        """Of a row's cells or a record. Raises `ValueError` for a missing or wrong field."""
        if isinstance(values, list):
            places = self._places.items()
            given = {name: x for name, place in places if (x := values[place].strip()) not in unset}
        else:
            given = {name: values[place] for name, place in self._places.items()}
        try:
            record = msgspec.convert(given, Record, strict=False)
        except msgspec.ValidationError:
            record = msgspec.convert(_respelled(given), Record, strict=False)
        service = record.service if isinstance(record.service, str) else ",".join(record.service)
        traits = _traits(record.proto, service, record.history, record.conn_state)
        ports = (record.id_orig_p, record.id_resp_p) if traits.protocol in WITH_PORTS else (0, 0)
        ends = record.id_orig_h, str(ports[0]), record.id_resp_h, str(ports[1])
        counts = record.orig_pkts, record.orig_ip_bytes, record.resp_pkts, record.resp_ip_bytes
        origin = RawOrigin(_time(record.ts), *ends, record.uid)
        return Connection(
            origin, (record.duration, *ports, *counts), traits, self.label(values, unset)
        )

    @property
    def kinds(self) -> dict[Any, str]:
        """Of the columns that `connections` needs."""
        numbers = [self._places[field] for field in ("ts", *_WHOLE) if field in self._places]
        texts = dict.fromkeys([*self._places.values(), *self._labels], TEXT)
        return texts | dict.fromkeys(numbers, NUMBER)

    def connections(
        self, lines: Sequence[int], columns: Mapping[Any, Any], unset: Set[str] = UNSET
    ) -> Connections | None:
        """What `connection` would give for each row. None if one needs its rules or a message."""
        blank = [""] * len(lines)

        def column(field: str) -> Sequence[Any]:
            cells = columns.get(self._places.get(field), blank)
            return cells if unset.isdisjoint(cells) else ["" if x in unset else x for x in cells]

        def traits_of(words: tuple[str, ...]) -> Traits:
            return _traits(*("" if word in unset else word for word in words))

        try:
            whole = np.array([columns[self._places[field]] for field in _WHOLE], float)
            starts = np.array(columns[self._places["ts"]], float)
            durations = [float(cell or 0) for cell in column("duration")]
            fields = "proto", "service", "history", "conn_state"
            words = (columns.get(self._places.get(field), blank) for field in fields)
            traits = mapped(traits_of, zip(*words, strict=True))
            written = zip(*(columns[place] for place in self._labels), strict=True)
            labels = mapped(lambda cells: _label(cells, unset), written)
        except (KeyError, TypeError, ValueError):
            return None
        in_range = (whole >= 0).all() and whole[:2].max() < 2**16 and whole.max() < 2**53
        if not in_range or (whole % 1).any() or not ((starts > 0) & (starts < _MOST_SECONDS)).all():
            return None
        whole[:2] *= [each.protocol in WITH_PORTS for each in traits]
        source_ports, ports = (map(str, each) for each in whole[:2].astype(int).tolist())
        ends = column("id.orig_h"), source_ports, column("id.resp_h"), ports
        origins = zipped(all_in_utc(starts), *ends, column("uid"), repeat(""))
        return Connections(list(lines), origins, np.vstack([durations, whole]), traits, labels)


@lru_cache(256)
def fields_under(keys: tuple[str, ...], label: str) -> Fields:
    return Fields(((str(key), key) for key in keys), label)


def flattened(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some collectors nest the four fields of `id`."""
    if isinstance(ends := record.get("id"), dict):
        return {**record, **{f"id.{name}": value for name, value in ends.items()}}
    return record


def at_places(names: Sequence[str], label: str) -> Fields:
    return Fields(((name, place) for place, name in enumerate(names) if name.strip()), label)


def is_meant(names: Sequence[str]) -> bool:
    """Whether these are Zeek's fields, though some may be missing."""
    fields = at_places(names, "")
    return not fields.lacks(["conn_state"]) or 2 * len(fields.lacks()) < len(NEEDED)


def is_complete(names: Sequence[str]) -> bool:
    return not at_places(names, "").lacks()


def field_score(cells: list[str]) -> int:
    return len(_FIELDS.keys() & set(map(_plain, cells)))


def lacking(missing: list[str]) -> str:
    return f"lacks the field{'s' if len(missing) > 1 else ''} {', '.join(map(repr, missing))}"


def _respelled(given: dict[str, Any]) -> dict[str, Any]:
    given = {name: x for name, x in given.items() if x is not None and str(x).strip() not in UNSET}
    if missing := [field for field in _ALWAYS_SET if field not in given]:
        raise ValueError(f"it {lacking(missing)}")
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


def _label(cells: Iterable[object], unset: Set[str]) -> str:
    written = (text(str(cell)) for cell in cells if cell is not None)
    return next((label for label in written if label not in unset), "")


@lru_cache(4096)
def _traits(name: str, service: str, history: str, state: str) -> Traits:
    if (protocol := protocol_named(name)) == "other" and keyword(name) != "unknown_transport":
        raise ValueError(f"{name[:40]!r} in 'proto' is none of Zeek's protocols")
    if protocol == "tcp" and not history and state not in ("", "OTH"):
        raise ValueError("it lacks the field 'history'")
    flags = [0, 0]
    for letter in history:  # the originator's packets are capitals
        flags[letter.islower()] |= _HISTORY.get(letter.lower(), 0)
    opened = "S" in history
    return Traits(
        protocol, service, "", (flags[0], flags[1]), opened, "^" in history and not opened
    )


def _time(written: Any) -> str:
    """In UTC. It is no feature, so one that has no zone or cannot be read stays as it is."""
    try:
        seconds = float(written)
        while _MOST_SECONDS < seconds < 1e20:
            seconds /= 1000
        when: datetime | None = datetime.fromtimestamp(seconds, timezone.utc)
    except (TypeError, ValueError, OverflowError, OSError):
        when = None if lacks_zone(str(written)) else moment(str(written))
    return in_utc(when) if when else str(written)
