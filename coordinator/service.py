"""The serving coordinator: answer devices, and work through requests and training runs."""

import secrets
import threading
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
from coordinator.state.records import Pulse, Request
from coordinator.state.store import Store
from protocol.link import Link

_IDLE_SECONDS = 0.1
_PULSE_SECONDS = 1.0
_GATHERING_SECONDS = 0.5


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
        self._store, self._processor = store, Processor(self.context, methods)
        self._next_pulse = 0.0
        self._withdrawals: set[int] = set()
        store.write_files()

    def serve(self, stop: threading.Event) -> None:
        def heartbeat() -> bool:
            self._record_pulse()
            return stop.is_set()

        self.fleet.should_stop = heartbeat
        with suppress(Stopped):
            while True:
                if not self.work():
                    self.idle(_IDLE_SECONDS)

    def work(self) -> bool:
        """Do the next piece of work, if there is one. Deletions go before new training."""
        self.fleet.pump()
        waiting = [request for request in self._store.requests.values() if not request.ended]
        run = next((run for run in self._store.runs.values() if not run.ended), None)
        if run and (run.state == "running" or not waiting):
            runs.carry_out(self.context, run)
        elif self._more_may_follow(waiting):
            self.idle(_GATHERING_SECONDS)
        elif waiting:
            self._processor.advance(waiting)
        return bool(run or waiting)

    def idle(self, seconds: float) -> None:
        end = self.fleet.now() + seconds
        while (left := end - self.fleet.now()) > 1e-6:
            self.fleet.pump(min(left, _IDLE_SECONDS))

    def _more_may_follow(self, waiting: list[Request]) -> bool:
        """Withdrawals that are sent together arrive a moment apart, and should share one model."""
        seen, self._withdrawals = self._withdrawals, {r.number for r in waiting if r.withdrawal}
        urgent = any(request.demand.compromised for request in waiting)
        return bool(self._withdrawals - seen) and not urgent and len(waiting) < MOST_TOGETHER

    def _record_pulse(self) -> None:
        if self.fleet.now() >= self._next_pulse:
            self._next_pulse = self.fleet.now() + _PULSE_SECONDS
            pulse = Pulse(sorted(self.fleet.roster.online), dict(self.fleet.channel.drops))
            if pulse != self._store.pulses.get("pulse"):
                self._store.pulses["pulse"] = pulse
