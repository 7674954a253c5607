"""The serving coordinator: answer devices, and work through requests and training runs."""

import logging
import secrets
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from coordinator.comms.dispatch import Dispatcher, Stopped
from coordinator.enrolment import Entropy
from coordinator.learning import runs
from coordinator.learning.context import Context
from coordinator.methods import METHODS
from coordinator.networks.network import compute_device
from coordinator.removal.case import Method
from coordinator.removal.intake import Intake
from coordinator.removal.processing import Processor
from coordinator.removal.scheduling import MOST_TOGETHER
from coordinator.security import broker_files
from coordinator.state.records import Pulse, Request, Run
from coordinator.state.store import Store
from protocol.errors import StorageFault
from protocol.link import Link

_IDLE_SECONDS = 0.1
_PULSE_SECONDS = 1.0
_GATHERING_SECONDS = 0.5
_RENEWAL_SECONDS = 3600.0
_STALLED_SECONDS = 600.0

log = logging.getLogger("rescind.service")


class Service:
    def __init__(
        self,
        store: Store,
        link: Link,
        *,
        compute: str = "auto",
        entropy: Entropy = secrets.token_bytes,
        methods: Mapping[str, Method] = METHODS,
        withdrawal_method: str = "auto",
    ) -> None:
        intake = Intake(store, entropy, withdrawal_method)
        self.fleet = Dispatcher(store, link, intake.withdrawal)
        random = np.random.default_rng(list(entropy(16)))
        self.context = Context(store, self.fleet, compute_device(compute), random)
        self._store, self.processor = store, Processor(self.context, methods)
        self._next_pulse = self._next_renewal = self.fleet.now()
        self._storage_fault = ""
        self._withdrawals: set[int] = set()
        self._in_line = 0, 0  # the next run, and the first request that came after it
        store.write_files()

    def serve(self, stop: threading.Event) -> None:
        def heartbeat() -> bool:
            if not stop.is_set():
                self._upkeep()
            return stop.is_set()

        self.fleet.should_stop = heartbeat
        with suppress(Stopped):
            while True:
                try:
                    if not self.work():
                        self.idle(_IDLE_SECONDS)
                except StorageFault as fault:  # all work goes on from what was last stored
                    if not self._storage_fault:
                        log.error("%s", fault)
                    self._storage_fault = str(fault)
                    stop.wait(_PULSE_SECONDS)

    def troubles(self) -> list[str]:
        """Why it cannot do its work now. Safe from any thread."""
        outage = self.fleet.channel.link.outage
        stalled = self.fleet.now() > self._next_pulse + _STALLED_SECONDS
        found = [outage and f"the broker: {outage.detail}", self._storage_fault]
        return [trouble for trouble in [*found, "it has stalled" * stalled] if trouble]

    def work(self) -> bool:
        """Do the next piece of work, if there is one."""
        self.fleet.pump()
        waiting = self._store.waiting_requests()
        run = next(iter(self._store.runs.unfinished()), None)
        if not (run or waiting) and self.fleet.announced != self._store.release.entry.version:
            self.fleet.announce(wait=False)  # a rollback, which another process made
        if run and (run.state == "running" or not self._ahead_of(run, waiting)):
            runs.carry_out(self.context, run)
        elif self._more_may_follow(waiting):
            self.idle(_GATHERING_SECONDS)
        elif waiting:
            self.processor.advance(waiting)
        return bool(run or waiting)

    def idle(self, seconds: float) -> None:
        end = self.fleet.now() + seconds
        while (left := end - self.fleet.now()) > 1e-6:
            self.fleet.pump(min(left, _IDLE_SECONDS))

    def _ahead_of(self, run: Run, waiting: list[Request]) -> bool:
        """Deletions go before a run, but no stream of later withdrawals keeps it out for good."""
        if self._in_line[0] != run.number:
            self._in_line = run.number, self._store.requests.next_number()
        return any(
            r.number < self._in_line[1] or not r.withdrawal or r.demand.compromised or r.removal
            for r in waiting
        )

    def _more_may_follow(self, waiting: list[Request]) -> bool:
        """Withdrawals that are sent together arrive a moment apart, and should share one model."""
        seen, self._withdrawals = self._withdrawals, {r.number for r in waiting if r.withdrawal}
        urgent = any(request.demand.compromised for request in waiting)
        return bool(self._withdrawals - seen) and not urgent and len(waiting) < MOST_TOGETHER

    def _upkeep(self) -> None:
        moment, roster, channel = self.fleet.now(), self.fleet.roster, self.fleet.channel
        if moment >= self._next_pulse:
            self._next_pulse = moment + _PULSE_SECONDS
            drops = channel.drops + Counter({"too frequent": channel.link.turned_away})
            twins = roster.twins.found(moment)
            pulse = Pulse(sorted(roster.online), dict(drops), twins, channel.link.outage)
            if self._storage_fault or pulse != self._store.pulses.get("pulse"):
                self._store.pulses["pulse"], self._storage_fault = pulse, ""
        if moment >= self._next_renewal:
            broker_files.refresh(self._store)
            self._next_renewal = moment + _RENEWAL_SECONDS
