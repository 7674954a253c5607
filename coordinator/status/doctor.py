"""Find the broken link between the coordinator and its devices."""

from collections.abc import Callable
from datetime import timedelta

from coordinator.fleet.pki import broker_files
from coordinator.status import concerns, reports
from coordinator.store.folder import Store
from coordinator.store.records import now
from coordinator.wording import abridged
from edge_sdk.common.diagnosis import TOO_LARGE, Diagnosis, diagnose_broker, disk, try_broker
from protocol.release import RELEASE, is_newer
from protocol.wire.topics import COORDINATOR

_EXPIRY_WARNING = timedelta(days=90)
# By kind of concern.
_LINKS = {
    "old_agent": "agents",
    "cloned": "identity",
    "late": "devices",
    "offline": "devices",
    "not_detecting": "detection",
}


def examine(store: Store, probe: Callable[[], bool | None]) -> list[Diagnosis]:
    """`probe` has the service try the largest packets on a device."""
    store.database.check()
    fleet, found = concerns.status(store), [disk(store.folder, store.database), _clock(store)]
    if expires := store.credentials.expires:
        soon, detail = expires - now() < _EXPIRY_WARNING, f"they last until {expires:%Y-%m-%d}"
        renew = "; `rescind serve` renews them" if soon else ""
        found.append(Diagnosis("certificates", "warning" if soon else "ok", detail + renew))
    if fleet.serving or not store.config.embedded_broker:
        broker, outage = broker_files.coordinators_broker(store.broker_settings), fleet.outage
        passes: bool | None = True
        if not outage and fleet.online:  # which shows that small packets pass
            outage = TOO_LARGE if (passes := probe()) is False else None
        elif not outage:
            outage = try_broker(
                store.config.fleet, broker, COORDINATOR, lambda: store.credentials.access
            )
        found += diagnose_broker(broker, outage)
        if passes is None:
            found[-1] = Diagnosis("size", "warning", "it was not tried; ask again once it is idle")
        if outage and broker_files.own_node(store.broker_settings):
            found += _confinement(store)
    if fleet.serving:
        found.append(
            Diagnosis("service", "ok", f"{fleet.online} of {fleet.devices} devices online")
        )
    else:
        found.append(Diagnosis("service", "broken", "nobody serves; start `rescind serve`"))
    return found + _devices(store, fleet)


def _clock(store: Store) -> Diagnosis:
    if (released := store.release.released) > now() + timedelta(minutes=5):
        return Diagnosis(
            "clock", "broken", f"it is behind the last release, on {released:%Y-%m-%d}"
        )
    return Diagnosis("clock", "ok", f"it is {now():%Y-%m-%d %H:%M} UTC")


def _confinement(store: Store) -> list[Diagnosis]:
    if command := broker_files.apparmor_remedy(store.folder / broker_files.FOLDER):
        return [
            Diagnosis("AppArmor", "warning", f"it may deny Mosquitto its files; run `{command}`")
        ]
    return []


def _devices(store: Store, fleet: reports.FleetReport) -> list[Diagnosis]:
    newer = [m.name for m in store.members.values() if is_newer(m.release, than=RELEASE)]
    found = [Diagnosis("version", "ok", f"{RELEASE}, and no device is newer")]
    if newer:
        detail = f"{RELEASE} is older than on {abridged(newer)}; upgrade the coordinator"
        found = [Diagnosis("version", "warning", detail)]
    for name, link in _LINKS.items():
        for each in concerns.summaries([c for c in fleet.concerns if c.kind == name]):
            found.append(Diagnosis(link, "broken" if name == "cloned" else "warning", each.text))
    return found
