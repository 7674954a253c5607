"""Each site's standing and all else that takes a pass over every device, kept ready for viewers."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from coordinator.status import concerns, reports, site_reports
from coordinator.status.concerns import KINDS, at_its_site
from coordinator.status.reports import DeviceReport, FleetReport
from coordinator.status.site_reports import EvaluationReport, SiteReport
from coordinator.store.folder import Store
from coordinator.store.records import now

Tone = Literal["bad", "unsure", "good", "quiet"]

_ORDER = ("bad", "unsure", "good", "quiet")
_MOST_SIGNS = 12
_GLANCE_SECONDS = 0.25
_REST = 30  # times as long as the work, so that the devices' chatter costs 3% of a processor
_OLDEST_SECONDS = 60  # a device becomes late with nothing being written

log = logging.getLogger("rescind.http")


@dataclass(frozen=True)
class Sign:
    tone: Tone
    word: str
    advice: str = ""
    kind: str = ""  # of the concern that it stands for


@dataclass(frozen=True)
class Site:
    device: DeviceReport
    scores: SiteReport | None
    signs: list[Sign]  # the gravest first

    @property
    def name(self) -> str:
        return self.device.name

    @property
    def standing(self) -> Sign:
        return _standing(self.device)


FILTERS: dict[str, Callable[[Site], bool]] = {
    "all": lambda _: True,
    "attention": lambda site: site.signs[0].tone in ("bad", "unsure"),
    "online": lambda site: site.device.online,
    "paused": lambda site: site.device.paused,
    "invited": lambda site: bool(site.device.ticket_until),
    "removed": lambda site: site.device.state == "removed",
}


def sites_of(fleet: FleetReport, devices: list[DeviceReport]) -> list[Site]:
    """Those that need attention first."""
    scores = {site.name: site for site in fleet.evaluation.sites} if fleet.evaluation else {}
    concerns = defaultdict[str, list[Sign]](list)
    for concern in fleet.concerns:
        if (kind := KINDS[concern.kind]).badge:
            tone: Tone = "bad" if kind.is_grave else "unsure"
            concerns[concern.subject].append(
                Sign(tone, kind.badge, at_its_site(concern), concern.kind)
            )

    def site(device: DeviceReport) -> Site:
        signs, standing = concerns[device.name][:_MOST_SIGNS], _standing(device)
        signs += [] if standing.word in (sign.word for sign in signs) else [standing]
        return Site(device, scores.get(device.name), sorted(signs, key=_gravity))

    return sorted(map(site, devices), key=lambda site: _gravity(site.signs[0]))


def _gravity(sign: Sign) -> int:
    return _ORDER.index(sign.tone)


def _standing(device: DeviceReport) -> Sign:
    if device.state == "removed":
        return Sign("quiet", "Removed")
    if device.state == "leaving":
        return Sign("unsure", "Leaving", "A request to remove it is open.")
    if device.revoked:
        told = (
            "It is also paused." if device.paused else "What it taught stays until you remove it."
        )
        return Sign("unsure", "Revoked", told)
    if device.ticket_until and device.ticket_until < now():
        return Sign("quiet", "Ticket expired")
    if device.ticket_until:
        told = "It has yet to join: run `rescind-edge join` with its ticket."
        return Sign("quiet", "Invited", told)
    if device.paused:
        return Sign("quiet", "Paused")
    if device.online and not device.rows:
        return Sign("good", "Online", "It has no rows to teach yet.")
    return Sign("good", "Online") if device.online else Sign("quiet", "Offline")


@dataclass(frozen=True)
class Overview:
    fleet: reports.FleetReport
    sites: dict[str, Site]
    filtered: dict[str, list[Site]]
    groups: list[str]
    models: dict[str, reports.ModelReport]  # by version, the oldest first
    classes: list[reports.ClassReport]

    @classmethod
    def of(cls, store: Store, evaluation: EvaluationReport) -> "Overview":
        """In no transaction, since a long reader would keep a removal from emptying the log."""
        devices = reports.devices(store)
        fleet = concerns.status_from(store, devices, evaluation)
        sites = sites_of(fleet, devices)
        models = map(reports.model, store.releases.values())
        return cls(
            fleet,
            {site.name: site for site in sites},
            {name: list(filter(belongs, sites)) for name, belongs in FILTERS.items()},
            sorted({each.group for each in devices if each.group and each.state != "removed"}),
            {model.version: model for model in models},
            reports.classes(store),
        )


class OverviewCache:
    """It follows models, runs and requests at once, and the devices as often as is cheap."""

    def __init__(self, look: Callable[[], AbstractContextManager[Store]]) -> None:
        self._look, self._lock = look, threading.Lock()
        self._latest: Overview | None = None
        self._milestones: object = None
        self._rests_until = 0.0
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def latest(self) -> Overview:
        return self._latest or self.refresh()

    def refresh(self) -> Overview:
        with self._lock, self._look() as store:
            milestones, earlier = _milestones(store), self._latest
            kept = earlier and milestones == self._milestones and earlier.fleet.evaluation
            evaluation, started = kept or site_reports.evaluation(store), time.thread_time()
            self._latest = overview = Overview.of(store, evaluation)
            self._milestones = milestones
            self._rests_until = time.monotonic() + _REST * (time.thread_time() - started)
            return overview

    def _watch(self) -> None:
        with self._look() as store:
            seen = None
            while True:
                try:
                    writes = store.database.execute("PRAGMA data_version")
                    state = writes, time.monotonic() // _OLDEST_SECONDS
                    is_rested = time.monotonic() >= self._rests_until
                    if state != seen and (is_rested or _milestones(store) != self._milestones):
                        seen = state
                        self.refresh()
                except Exception as error:  # each page then tries for itself, and says what failed
                    log.debug("there is no overview: %s", error)
                    self._latest = None
                time.sleep(_GLANCE_SECONDS)


def _milestones(store: Store) -> object:
    """Cheap to read, and different once a model is released or judged, or work begins or ends."""
    return (
        store.releases.next_number(),
        held.run if (held := store.held) else None,
        store.database.execute("SELECT record FROM scores ORDER BY rowid DESC LIMIT 1"),
        [run.number for run in store.runs.unfinished()],
        [(request.number, request.ended) for request in store.requests.unfinished()],
        store.runs.next_number(),
        store.requests.next_number(),
    )
