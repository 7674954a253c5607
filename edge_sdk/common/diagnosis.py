"""What both `doctor` commands try: the disk, and each stage of the way to the broker."""

import shutil
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from edge_sdk.common.storage.database import Database
from protocol.transport.broker import Access, nodes_of
from protocol.transport.link import MAX_PACKET, Outage, Stage
from protocol.transport.mqtt import ECHO, MqttLink, Unreachable
from protocol.transport.outages import advice
from protocol.wire.ticket import Fleet
from protocol.wire.topics import COORDINATOR

TOO_LARGE = Outage(
    "size",
    f"small packets pass, but none of {MAX_PACKET // 1000} kB came back, so no model would arrive",
    "raise its limit on a packet's size to 128 kB, unless the link is only very slow",
)
_ECHO_SECONDS, _LARGE_SECONDS = 3.0, 10.0
LEAST_FREE_BYTES = 2**26


class Diagnosis(Struct, frozen=True):
    link: str
    verdict: Literal["ok", "warning", "broken"]
    detail: str


def try_broker(fleet: Fleet, broker: str, name: str, access: Callable[[], Access]) -> Outage | None:
    """MQTT 3.1.1 acknowledges a packet that the ACL denies, so only an echo shows that it passed.

    A broker that knows its clients by their login drops the member's other connection for this.
    """
    topic = fleet.topics.route(name, COORDINATOR)
    try:
        with closing(MqttLink(broker, f"{fleet.id}-{name}.doctor", topic, access)) as link:
            if not _echoes(link, topic, len(ECHO), _ECHO_SECONDS, tries=3):
                return Outage("ACL", f"it passes nothing on {topic}")
            return None if _echoes(link, topic, MAX_PACKET, _LARGE_SECONDS) else TOO_LARGE
    except Unreachable as error:
        return error.outage


def _echoes(link: MqttLink, topic: str, size: int, seconds: float, tries: int = 1) -> bool:
    for _ in range(tries):
        link.publish(topic, ECHO.ljust(size))
        deadline = time.monotonic() + seconds / tries
        while link.echoed < size and time.monotonic() < deadline:
            time.sleep(0.02)
        if link.echoed >= size:
            return True
    return False


def diagnose_broker(broker: str, outage: Outage | None) -> list[Diagnosis]:
    """The stages of a connection in order, up to the broken one."""
    found, encrypted = list[Diagnosis](), nodes_of(broker)[0].encrypted
    passed = {
        "DNS": "the broker's name is known",
        "TCP": f"{broker} accepts connections",
        "TLS": "the certificates are accepted" if encrypted else "",
        "login": "the broker lets this member in",
        "ACL": "packets pass",
        "size": "the largest pass too",
    }
    for stage in get_args(Stage):
        if outage and outage.stage == stage:
            return [*found, Diagnosis(stage, "broken", advice(outage))]
        if detail := passed.get(stage):
            found.append(Diagnosis(stage, "ok", detail))
    return found


def disk(folder: Path, database: Database) -> Diagnosis:
    free = shutil.disk_usage(folder).free
    if free < LEAST_FREE_BYTES:
        return Diagnosis("disk", "broken", f"only {free:,} bytes are free; make room")
    if lack := database.lack_of_room():
        return Diagnosis("disk", "broken", f"{lack}; make room")
    return Diagnosis("disk", "ok", f"{free / 2**30:,.1f} GiB are free")
