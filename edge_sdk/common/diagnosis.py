"""What both `doctor` commands try: the disk, and each stage of the way to the broker."""

import shutil
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from edge_sdk.common.storage.database import Database
from protocol.transport.broker import Access, nodes_of
from protocol.transport.link import Outage, Stage
from protocol.transport.mqtt import ECHO, MqttLink, Unreachable
from protocol.transport.outages import advice
from protocol.wire.ticket import Fleet
from protocol.wire.topics import COORDINATOR

_ECHO_SECONDS = 3.0
_LEAST_FREE_BYTES = 2**26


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
            for _ in range(3):
                link.publish(topic, ECHO)
                if link.echoed.wait(_ECHO_SECONDS / 3):
                    return None
    except Unreachable as error:
        return error.outage
    return Outage("ACL", f"it passes nothing on {topic}")


def diagnose_broker(broker: str, outage: Outage | None) -> list[Diagnosis]:
    """The stages of a connection in order, up to the broken one."""
    found, encrypted = list[Diagnosis](), nodes_of(broker)[0].encrypted
    passed = {
        "DNS": "the broker's name is known",
        "TCP": f"{broker} accepts connections",
        "TLS": "the certificates are accepted" if encrypted else "",
        "login": "the broker lets this member in",
        "ACL": "packets pass",
    }
    for stage in get_args(Stage):
        if outage and outage.stage == stage:
            return [*found, Diagnosis(stage, "broken", advice(outage))]
        if detail := passed.get(stage):
            found.append(Diagnosis(stage, "ok", detail))
    return found


def disk(folder: Path, database: Database) -> Diagnosis:
    free = shutil.disk_usage(folder).free
    if free < _LEAST_FREE_BYTES:
        return Diagnosis("disk", "broken", f"only {free:,} bytes are free; make room")
    if lack := database.lack_of_room():
        return Diagnosis("disk", "broken", f"{lack}; make room")
    return Diagnosis("disk", "ok", f"{free / 2**30:,.1f} GiB are free")
