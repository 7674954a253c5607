"""Find the broken link between a device and its coordinator."""

import shutil
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from edge_sdk.store import Contact, DeviceStore
from protocol.broker import Access, nodes_of
from protocol.errors import StorageFault
from protocol.link import Outage, Stage
from protocol.mqtt import ECHO, MqttLink, Unreachable, advice
from protocol.release import RELEASE, is_newer
from protocol.ticket import Fleet
from protocol.topics import COORDINATOR

_ECHO_SECONDS = 3.0
_LEAST_FREE_BYTES = 2**26
_MOST_MINUTES_OFF = 5


class Finding(Struct, frozen=True):
    link: str
    verdict: Literal["ok", "warning", "broken"]
    detail: str


def await_contact(store: DeviceStore, timeout: float) -> Contact | None:
    """Have the running agent report, and wait for the coordinator to answer that very report."""
    with suppress(StorageFault):
        with store.change() as state:
            revision = state.revision
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            if (contact := store.contacts.get("contact")) and contact.revision > revision:
                return contact
            time.sleep(0.1)
    return None


def examine(store: DeviceStore, contact: Contact | None) -> list[Finding]:
    fleet, found = store.profile.fleet, [disk(store.folder)]
    outage = None if contact else try_broker(fleet, fleet.broker, store.profile.name, store.access)
    found += broker_findings(fleet.broker, outage)
    if contact:
        found += [Finding("coordinator", "ok", "it answered"), _clock(contact), _version(contact)]
    elif store.database.read_only:
        detail = "it was not asked, since that takes write access to the device's folder"
        found.append(Finding("coordinator", "warning", detail))
    elif not outage:
        problem = "it did not answer; check that `rescind serve` runs, and `rescind devices`"
        found.append(Finding("coordinator", "broken", problem))
    return found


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


def broker_findings(broker: str, outage: Outage | None) -> list[Finding]:
    """The stages of a connection in order, up to the broken one."""
    found, encrypted = list[Finding](), nodes_of(broker)[0].encrypted
    passed = {
        "DNS": "the broker's name is known",
        "TCP": f"{broker} accepts connections",
        "TLS": "the certificates are accepted" if encrypted else "",
        "login": "the broker lets this member in",
        "ACL": "packets pass",
    }
    for stage in get_args(Stage):
        if outage and outage.stage == stage:
            return [*found, Finding(stage, "broken", advice(outage))]
        if detail := passed.get(stage):
            found.append(Finding(stage, "ok", detail))
    return found


def disk(folder: Path) -> Finding:
    free = shutil.disk_usage(folder).free
    if free < _LEAST_FREE_BYTES:
        return Finding("disk", "broken", f"only {free:,} bytes are free; make room")
    return Finding("disk", "ok", f"{free / 2**30:,.1f} GiB are free")


def _clock(contact: Contact) -> Finding:
    if abs(minutes := contact.minutes_ahead) <= _MOST_MINUTES_OFF:
        return Finding("clock", "ok", "it agrees with the coordinator's")
    side = "ahead of" if minutes > 0 else "behind"
    return Finding("clock", "warning", f"it is {abs(minutes):,} minutes {side} the coordinator's")


def _version(contact: Contact) -> Finding:
    both = f"{RELEASE} here, {contact.release} at the coordinator"
    if is_newer(RELEASE, than=contact.release):
        return Finding("version", "warning", f"{both}; upgrade the coordinator first")
    return Finding("version", "ok", both)
