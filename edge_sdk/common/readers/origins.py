"""When and between whom a flow ran. No model sees this, but an alert needs it."""

import operator
import re
from collections.abc import Callable
from typing import NamedTuple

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
    time=r"ts|time|timestamp|datetime|stime",
    src_ip=r"(src|source).?(ip|addr|address)|id\.orig_h",
    src_port=r"(src|source).?port|sport|id\.orig_p",
    dest_ip=r"(dst|dest|destination).?(ip|addr|address)|id\.resp_h",
    dest_port=r"(dst|dest|destination).?port|ds?port|id\.resp_p",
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
    return lambda cells: Origin._make(map(str.strip, pick([*cells, ""])))
