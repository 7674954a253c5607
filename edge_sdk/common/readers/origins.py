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

from edge_sdk.common.readers.cells import MISSING, number
from edge_sdk.common.readers.table import fold
from protocol.origins import address, place


class Origin(NamedTuple):
    """As the file writes them, or empty."""

    time: str = ""
    src_ip: str = ""
    src_port: str = ""
    dest_ip: str = ""
    dest_port: str = ""
    flow_id: str = ""
    alerted: str = ""  # "yes" or "no", from Suricata alone


COLUMNS = Origin(
    time=r"ts|time|timestamp|datetime|stime|start.?time|(bidirectional_|date )?first.?seen(_ms)?",
    src_ip=r"(ipv[46]_)?(src|source).?(ip|addr|address)|id[._]orig_h|sa|saddr",
    src_port=r"(l4_)?(src|source).?port|sport|id[._]orig_p|sp",
    dest_ip=r"(ipv[46]_)?(dst|dest|destination).?(ip|addr|address)|id[._]resp_h|da|daddr",
    dest_port=r"(l4_)?(dst|dest|destination).?port|ds?port|id[._]resp_p|dp",
    flow_id=r"uid|flow.?id",
    alerted=r"alerted",
)
_PORTS = Origin._fields.index("src_port"), Origin._fields.index("dest_port")
_IN_UTC = re.compile(r"([12]\d{3}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}\+00:00\n)+", re.ASCII)


def origin_places(header: list[str]) -> list[int]:
    """Of each field, or -1."""
    return [
        next(
            (column for column, name in enumerate(header) if re.fullmatch(pattern, fold(name))), -1
        )
        for pattern in COLUMNS
    ]


def origin_reader(header: list[str]) -> Callable[[list[str]], Origin]:
    places = origin_places(header)
    if max(places) < 0:
        unknown = Origin()
        return lambda cells: unknown
    pick = operator.itemgetter(*places)

    def read(cells: list[str]) -> Origin:
        time, source, source_port, destination, port, *rest = map(str.strip, pick([*cells, ""]))
        return Origin(time, source, _port(source_port), destination, _port(port), *rest)

    return read


def origins_in(columns: Sequence[Sequence[str] | None], count: int) -> list[Origin]:
    """From a column for each field that there is."""
    if all(column is None for column in columns):
        return [Origin()] * count
    fields = [[""] * count if each is None else list(map(str.strip, each)) for each in columns]
    for port in _PORTS:
        if not "".join(fields[port]).isdigit():
            fields[port] = list(map(_port, fields[port]))
    return zipped(*fields)


def zipped(*fields: Iterable[str]) -> list[Origin]:
    """Thrice as fast as a call of `Origin` for each."""
    return list(map(tuple.__new__, itertools.repeat(Origin), zip(*fields, strict=False)))


def places_of(origins: Sequence[Origin]) -> NDArray[np.object_] | None:
    """As `Flows.places`."""
    times, sources, _, destinations, *_ = zip(*origins, strict=True) if origins else [()] * 4
    columns = _microseconds(times), list(map(address, sources)), list(map(address, destinations))
    return np.array(columns, object).T if any(any(each) for each in columns) else None


def _microseconds(times: Sequence[str]) -> list[int]:
    if len(times) > 1 and _IN_UTC.fullmatch("\n".join([*times, ""])):
        with suppress(ValueError):
            moments = np.array([time[:-6] for time in times], "datetime64[us]")
            return list(moments.astype(np.int64).tolist())
    return [place(time, "", "")[0] if time else 0 for time in times]


def all_in_utc(seconds: np.ndarray) -> list[str]:
    """As `in_utc` would give each of these times since 1970."""
    fractions, whole = np.modf(seconds)
    microseconds = whole.astype(np.int64) * 10**6 + np.rint(fractions * 1e6).astype(np.int64)
    written = np.datetime_as_string(microseconds.astype("datetime64[us]"))
    return [f"{time}+00:00" for time in written.tolist()]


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
