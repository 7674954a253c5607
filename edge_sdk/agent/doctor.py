"""Find the broken link between a device and its coordinator."""

import time
from contextlib import suppress

from edge_sdk.common.diagnosis import TOO_LARGE, Diagnosis, diagnose_broker, disk, try_broker
from edge_sdk.common.learning.inference import DETECTS_NOTHING, detects_nothing
from edge_sdk.store import activity, witness
from edge_sdk.store.adding import fullness
from edge_sdk.store.folder import Contact, DeviceStore
from protocol.errors import StorageFault
from protocol.release import RELEASE, is_newer
from protocol.wire.messages import STARVED_SECONDS

_MOST_MINUTES_OFF = 5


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


def await_echo(store: DeviceStore, timeout: float) -> bool:
    """Have the running agent send the coordinator a packet of the largest size, and get it back."""
    with store.change() as state:
        state.echo = number = state.echo + 1
    deadline = time.monotonic() + timeout
    while store.echoes.get("echo") != number and time.monotonic() < deadline:
        time.sleep(0.05)
    return store.echoes.get("echo") == number


def examine(
    store: DeviceStore, contact: Contact | None, *, has_echoed: bool, is_running: bool
) -> list[Diagnosis]:
    fleet, found = store.fleet, [disk(store.folder, store.database)]
    outage = None if has_echoed else TOO_LARGE
    if not contact:
        outage = try_broker(fleet, fleet.broker, store.profile.name, store.access)
    found += diagnose_broker(fleet.broker, outage)
    if contact:
        found += [Diagnosis("coordinator", "ok", "it answered"), _clock(contact), _version(contact)]
    elif store.database.read_only:
        detail = "it was not asked, since that takes write access to the device's folder"
        found.append(Diagnosis("coordinator", "warning", detail))
    elif not outage:
        problem = "it did not answer; check that `rescind serve` runs, and `rescind devices`"
        found.append(Diagnosis("coordinator", "broken", problem))
    found += [] if store.state.removed else [_agent(is_running), _detection(store)]
    if alarm := witness.memory(store).alarm:
        found.append(Diagnosis("log", "broken", f"{alarm}; tell the fleet's auditor"))
    if warning := fullness(store):
        found.append(Diagnosis("rows", "warning", warning))
    if (model := store.model()) and detects_nothing(model):
        found.append(Diagnosis("model", "warning", f"{model.version} {DETECTS_NOTHING}"))
    return found


def _agent(is_running: bool) -> Diagnosis:
    if is_running:
        return Diagnosis("agent", "ok", "it runs")
    return Diagnosis("agent", "broken", "none runs, so the gateway is offline; `rescind-edge run`")


def _detection(store: DeviceStore) -> Diagnosis:
    if (idle := activity.idle_seconds(store.folder)) is not None and idle <= STARVED_SECONDS:
        return Diagnosis("detection", "ok", "it has read a flow within the hour")
    if activity.is_following(store.folder):
        return Diagnosis("detection", "warning", "its log has had no flow lately; check the sensor")
    return Diagnosis("detection", "warning", "no log is followed; `rescind-edge run --follow LOG`")


def _clock(contact: Contact) -> Diagnosis:
    if abs(minutes := contact.minutes_ahead) <= _MOST_MINUTES_OFF:
        return Diagnosis("clock", "ok", "it agrees with the coordinator's")
    side = "ahead of" if minutes > 0 else "behind"
    return Diagnosis("clock", "warning", f"it is {abs(minutes):,} minutes {side} the coordinator's")


def _version(contact: Contact) -> Diagnosis:
    both = f"{RELEASE} here, {contact.release} at the coordinator"
    if is_newer(RELEASE, than=contact.release):
        return Diagnosis("version", "warning", f"{both}; upgrade the coordinator first")
    return Diagnosis("version", "ok", both)
