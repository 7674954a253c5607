"""All that takes a pass over every device, worked out once for all viewers and ahead of them."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from coordinator import reports, site_reports
from coordinator.console.health import GROUPS, Site, sites_of
from coordinator.site_reports import EvaluationReport
from coordinator.store.folder import Store

_GLANCE_SECONDS = 0.25
_REST = 30  # times as long as the work, so that the devices' chatter costs 3% of a processor
_OLDEST_SECONDS = 60  # a device becomes late with nothing being written

log = logging.getLogger("rescind.http")


@dataclass(frozen=True)
class Overview:
    fleet: reports.FleetReport
    sites: dict[str, Site]
    groups: dict[str, list[Site]]
    models: dict[str, reports.ModelReport]  # by version, the oldest first
    classes: list[reports.ClassReport]

    @classmethod
    def of(cls, store: Store, evaluation: EvaluationReport | None = None) -> "Overview":
        """In no transaction, since a long reader would keep a removal from emptying the log."""
        fleet = reports.fleet(store, evaluation)
        sites = sites_of(fleet, reports.devices(store))
        models = map(reports.model, store.releases.values())
        return cls(
            fleet,
            {site.name: site for site in sites},
            {name: list(filter(belongs, sites)) for name, belongs in GROUPS.items()},
            {model.version: model for model in models},
            reports.classes(store),
        )


class Lookout:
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
