"""When and between whom a flow ran. No model sees this, but an alert needs it."""

import itertools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from edge_sdk.common.readers.tables.cells import MISSING, number
from edge_sdk.common.readers.tables.table import fold
from protocol.origins import Calendar, address, time_of


class RawOrigin(NamedTuple):
    """As the file writes them, or empty."""

    time: str = ""
    src_ip: str = ""
    src_port: str = ""
    dest_ip: str = ""
    dest_port: str = ""
    flow_id: str = ""
    alerted: str = ""  # "yes" or "no", from Suricata alone


COLUMNS = RawOrigin(
    time=r"@?(ts|time|timestamp|datetime|stime|start.?time)"
    r"|(bidirectional_|date )?first.?seen(_ms)?"
    r"|(time.?)?flow.?start(.?(ns|ms|(milli|micro|nano)?seconds))?|first.?switched"
    r"|(timestamp|event).?start",
    src_ip=r"(ipv[46]_)?(src|source).?(ip|(ipv[46].?)?addr(ess)?)|ip_src|id[._]orig_h|sa|saddr",
    src_port=r"(l4_)?(src|source).?(transport)?port|sport|id[._]orig_p|sp",
    dest_ip=r"(ipv[46]_)?(dst|dest|destination).?(ip|(ipv[46].?)?addr(ess)?)|ip_dst"
    r"|id[._]resp_h|da|daddr",
    dest_port=r"(l4_)?(dst|dest|destination).?(transport)?port|ds?port|id[._]resp_p|dp",
    flow_id=r"uid|flow.?id",
    alerted=r"alerted",
)
_PORTS = RawOrigin._fields.index("src_port"), RawOrigin._fields.index("dest_port")
_ADDRESSES = RawOrigin._fields.index("src_ip"), RawOrigin._fields.index("dest_ip")
_UNSPECIFIED = bytes(4), bytes(16)
_IN_UTC = re.compile(r"([12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00\n)+", re.ASCII)


def origin_columns(header: list[str]) -> list[list[int]]:
    """Of each field. Only an address has several, since IPv4 and IPv6 may each have their own."""
    found = (
        [column for column, name in enumerate(header) if re.fullmatch(pattern, fold(name))]
        for pattern in COLUMNS
    )
    return [columns if field in _ADDRESSES else columns[:1] for field, columns in enumerate(found)]


def origin_reader(header: list[str]) -> Callable[[list[str]], RawOrigin]:
    columns = origin_columns(header)
    if not any(columns):
        unknown = RawOrigin()
        return lambda cells: unknown
    pick = operator.itemgetter(*(each[0] if each else -1 for each in columns))
    shared = [(field, each) for field, each in enumerate(columns) if each[1:]]

    def read(cells: list[str]) -> RawOrigin:
        picked = list(pick([*cells, ""]))
        for field, among in shared:
            picked[field] = _in_use(*(cells[column] for column in among))
        time, source, source_port, destination, port, *rest = map(str.strip, picked)
        return RawOrigin(time, source, _port(source_port), destination, _port(port), *rest)

    return read


def origins_in(columns: Sequence[list[Sequence[str]]], count: int) -> list[RawOrigin]:
    """From the cells of each field's `origin_columns`."""
    if not any(columns):
        return [RawOrigin()] * count
    chosen = (map(_in_use, *c) if c[1:] else c[0] if c else [""] * count for c in columns)
    fields = [list(map(str.strip, cells)) for cells in chosen]
    for port in _PORTS:
        if not "".join(fields[port]).isdigit():
            fields[port] = list(map(_port, fields[port]))
    return zipped(*fields)


def zipped(*fields: Iterable[str]) -> list[RawOrigin]:
    """Thrice as fast as a call of `Origin` for each."""
    return list(map(tuple.__new__, itertools.repeat(RawOrigin), zip(*fields, strict=False)))


def origins_of(origins: Sequence[RawOrigin], calendar: Calendar) -> NDArray[np.object_] | None:
    """As `Flows.origins`."""
    times, sources, _, destinations, *_ = zip(*origins, strict=True) if origins else [()] * 4
    ends = list(map(address, sources)), list(map(address, destinations))
    if not set(ends[1]).isdisjoint(_UNSPECIFIED):  # the flow's addresses are in other columns
        for row, pair in enumerate(zip(*ends, strict=True)):
            if pair[0] in _UNSPECIFIED and pair[1] in _UNSPECIFIED:
                ends[0][row] = ends[1][row] = b""
    columns = _microseconds(times, calendar), *ends
    return np.array(columns, object).T if any(any(each) for each in columns) else None


def _in_use(*cells: str) -> str:
    """Exporters fill the other family's column with zeros, or leave it empty."""
    return max(cells, key=lambda cell: (any(address(cell)), bool(address(cell))))


def _microseconds(times: Sequence[str], calendar: Calendar) -> list[int]:
    if len(times) > 1 and _IN_UTC.fullmatch("\n".join([*times, ""])):
        with suppress(ValueError):
            moments = np.array([time[:-6] for time in times], "datetime64[us]")
            return list(moments.astype(np.int64).tolist())
    return [time_of(time, calendar) for time in times]


def all_in_utc(seconds: np.ndarray) -> list[str]:
    """As `in_utc` would give each of these times since 1970."""
    fractions, whole = np.modf(seconds)
    microseconds = whole.astype(np.int64) * 10**6 + np.rint(fractions * 1e6).astype(np.int64)
    written = microseconds.astype("datetime64[us]").astype("S").tolist()
    return b"+00:00 ".join([*written, b""]).decode().split()


def in_utc(when: datetime) -> str:
    """As ISO 8601, always with microseconds. Twice as fast as `isoformat`."""
    written = msgspec.json.encode(when.astimezone(timezone.utc))[1:-2].decode()
    return f"{written}+00:00" if when.microsecond else f"{written}.000000+00:00"


def _port(cell: str) -> str:
    """Argus writes some in hexadecimal, and a spreadsheet may add a fraction."""
    if not cell or cell.isdigit():
        return cell
    try:
        return "" if fold(cell) in MISSING else f"{number(cell, ','):g}"
    except ValueError:
        return cell
