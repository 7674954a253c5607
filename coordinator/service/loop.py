"""The serving coordinator: answer devices, and work through requests and training runs."""

import logging
import secrets
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from coordinator.fleet import moving
from coordinator.fleet.dispatcher import Dispatcher, Stopped
from coordinator.fleet.enrolment import Entropy
from coordinator.fleet.pki import broker_files
from coordinator.incidents import trials
from coordinator.models import family_of
from coordinator.requests import erasure
from coordinator.requests.intake import Intake
from coordinator.requests.pipeline import Pipeline
from coordinator.requests.scheduler import MOST_TOGETHER
from coordinator.service import schedule
from coordinator.service.runs import Trainer
from coordinator.store.folder import Store
from coordinator.store.queries import Calibration, Count, Evaluation, Probe, Query, Trial
from coordinator.store.records import TOO_FREQUENT, LiveStatus, Request, Run
from coordinator.training import calibration
from coordinator.training.aggregation import Aggregate, clipped_mean
from coordinator.training.environment import Environment
from coordinator.training.sites import briefly
from coordinator.unlearning.method import Method
from coordinator.unlearning.registry import METHODS
from protocol.errors import StorageFault
from protocol.transport.link import Link
from protocol.transport.memory import MemoryBroker
from protocol.wire.topics import COORDINATOR

_IDLE_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1.0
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
        aggregate: Aggregate = clipped_mean,
    ) -> None:
        family = family_of(store.network)
        intake = Intake(store, entropy, withdrawal_method, role="device")
        family.prepare(compute)
        self.dispatcher = Dispatcher(
            store, link, intake.withdrawal, family.largest_reply(store.model)
        )
        random = np.random.default_rng(list(entropy(16)))
        self.env = Environment(
            store,
            self.dispatcher,
            random,
            engine=lambda env: family_of(env.model.description.network).engine(env),
            compute=compute,
            aggregate=aggregate,
        )
        self.pipeline = Pipeline(store, self.dispatcher, self.env, methods, entropy)
        self._store, self._trainer = store, Trainer(store, self.dispatcher, self.env)
        self._next_heartbeat = self._next_renewal = self._next_resumption = self.dispatcher.now()
        self._methods, self._storage_fault = methods, ""
        self._withdrawals: set[int] = set()
        self._in_line = 0, 0  # the next run, and the first request that came after it
        store.write_files()

    @classmethod
    def alone(
        cls, store: Store, compute: str, methods: Mapping[str, Method] = METHODS
    ) -> "Service":
        """On a link with nobody on it, so that no device hears of what it does."""
        link = MemoryBroker().connect(store.config.fleet.topics.inbox(COORDINATOR))
        return cls(store, link, compute=compute, methods=methods)

    def serve(self, stop: threading.Event) -> None:
        def heartbeat() -> bool:
            if not stop.is_set():
                self._upkeep()
            return stop.is_set()

        self.dispatcher.should_stop = heartbeat
        with suppress(Stopped):
            while True:
                try:
                    if not self.work():
                        self.idle(_IDLE_SECONDS)
                except StorageFault as fault:  # all work goes on from what was last stored
                    if not self._storage_fault:
                        log.error("%s", fault)
                    self._storage_fault = str(fault)
                    stop.wait(_HEARTBEAT_SECONDS)

    def troubles(self) -> list[str]:
        """Why it cannot do its work now. Safe from any thread."""
        outage = self.dispatcher.channel.link.outage
        stalled = self.dispatcher.now() > self._next_heartbeat + _STALLED_SECONDS
        found = [outage and f"the broker: {outage.detail}", self._storage_fault]
        return [trouble for trouble in [*found, "it has stalled" if stalled else ""] if trouble]

    def work(self) -> bool:
        """Do the next piece of work, if there is one."""
        store = self._store  # whose model may have been switched, also by another process
        self.dispatcher.channel.limit_messages(family_of(store.network).largest_reply(store.model))
        self.dispatcher.pump()
        waiting = self._store.waiting_requests()
        if not waiting and self._resumes():
            return True
        run = next(iter(self._store.runs.unfinished()), None)
        if not (run or waiting) and self.dispatcher.announced != self._store.release.entry.version:
            self.dispatcher.announce(wait=False)  # a release that another process made
        if run and (run.state == "running" or not self._ahead_of(run, waiting)):
            self._trainer.carry_out(run)
        elif self._more_may_follow(waiting):
            self.idle(_GATHERING_SECONDS)
        elif waiting:
            self.pipeline.advance(waiting)
        elif store.owes_rebuilding:
            store.database.scrub()
            store.owes_rebuilding = False
        elif query := store.queries.next():
            self.answer_query(query)
            store.queries.answer(query)
        elif self._is_run_owed():
            with store.database.transaction():
                number, store.owes_training = store.runs.next_number(), False
                store.runs[number] = Run(number, store.recipe.rounds, from_scratch=False)
        elif schedule.is_due(store):
            schedule.take_turn(store, self.env)
        else:
            return False
        return True

    def answer_query(self, query: Query) -> None:
        match query:
            case Evaluation():
                self._trainer.evaluate()
            case Trial():
                trials.carry_out(self._store, self.env, self._methods, query)
            case Calibration():
                self.env.call_quorum()
                query.weights = (model := self._store.model).scoring_digest
                query.threshold, query.rows = calibration.fit(
                    self.env, model, query.percent, briefly(self.env)
                )
            case Probe():
                query.passes = self.dispatcher.probe()
            case Count():
                query.found = erasure.count_at_sites(self.env, query.selector, query.devices)

    def idle(self, seconds: float) -> None:
        end = self.dispatcher.now() + seconds
        while (left := end - self.dispatcher.now()) > 1e-6:
            self.dispatcher.pump(min(left, _IDLE_SECONDS))

    def _is_run_owed(self) -> bool:
        """For a removal that took more than was asked, once those who can make it good are back."""
        store, env = self._store, self.env
        back = (store.members[name] for name in store.left_out if env.is_online(name))
        is_owed = store.owes_training or any(map(env.can_take_part, back))
        return is_owed and not store.held and family_of(store.network).can_train(env)

    def _resumes(self) -> bool:
        """A look may read every device's record, so a large fleet gets fewer."""
        if (started := self.dispatcher.now()) < self._next_resumption:
            return False
        if not (is_resumed := self.pipeline.resume()):
            ended = self.dispatcher.now()
            self._next_resumption = ended + max(2 * _IDLE_SECONDS, 20 * (ended - started))
        return is_resumed

    def _ahead_of(self, run: Run, waiting: list[Request]) -> bool:
        """Deletions go before a run, but no stream of later withdrawals keeps it out for good."""
        if self._in_line[0] != run.number:
            self._in_line = run.number, self._store.requests.next_number()
        return any(
            r.number < self._in_line[1] or not r.withdrawal or r.asked.compromised or r.removal
            for r in waiting
        )

    def _more_may_follow(self, waiting: list[Request]) -> bool:
        """Withdrawals that are sent together arrive a moment apart, and should share one model."""
        seen, self._withdrawals = self._withdrawals, {r.number for r in waiting if r.withdrawal}
        urgent = any(request.asked.compromised for request in waiting)
        return bool(self._withdrawals - seen) and not urgent and len(waiting) < MOST_TOGETHER

    def _upkeep(self) -> None:
        moment, roster, channel = (
            self.dispatcher.now(),
            self.dispatcher.roster,
            self.dispatcher.channel,
        )
        if moment >= self._next_heartbeat:
            self._next_heartbeat = moment + _HEARTBEAT_SECONDS
            drops = channel.drops + Counter({TOO_FREQUENT: channel.link.turned_away})
            clones = roster.clones.found(moment)
            outage = channel.link.outage
            live = LiveStatus([] if outage else sorted(roster.online), dict(drops), clones, outage)
            if self._storage_fault or live != self._store.live_statuses.get("pulse"):
                self._store.live_statuses["pulse"], self._storage_fault = live, ""
            moving.finish_if_done(self._store)
        if moment >= self._next_renewal:
            broker_files.refresh(self._store)
            self._next_renewal = moment + _RENEWAL_SECONDS
