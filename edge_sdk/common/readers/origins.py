"""When and between whom a flow ran. No model sees this, but an alert needs it."""

import operator
import re
from collections.abc import Callable
from datetime import datetime, timezone
from typing import NamedTuple

import msgspec

from edge_sdk.common.readers.cells import MISSING, number
from edge_sdk.common.readers.table import fold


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


def origin_reader(header: list[str]) -> Callable[[list[str]], Origin]:
    places = [
        next((place for place, name in enumerate(header) if re.fullmatch(pattern, fold(name))), -1)
        for pattern in COLUMNS
    ]
    if max(places) < 0:
        unknown = Origin()
        return lambda cells: unknown
    pick = operator.itemgetter(*places)

    def read(cells: list[str]) -> Origin:
        time, source, source_port, destination, port, *rest = map(str.strip, pick([*cells, ""]))
        return Origin(time, source, _port(source_port), destination, _port(port), *rest)

    return read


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
