"""The coordinator's link, which connects only while no other coordinator of the fleet does."""

import logging
import threading
import time
from collections.abc import Callable

from coordinator.fleet.pki import broker_files
from coordinator.fleet.split_brain import (
    CALL_SECONDS,
    MARK,
    NOTES_A_SECOND,
    SplitBrainGuard,
    let_drain,
)
from coordinator.store.folder import Store
from coordinator.store.records import BrokerSettings
from protocol.transport.broker import Access, Node
from protocol.transport.fair_queue import FairQueue
from protocol.transport.link import Outage
from protocol.transport.mqtt import MqttLink, Unreachable
from protocol.wire.topics import COORDINATOR

# Of two that end their calls together, the broker evicts one before either has spoken.
_SETTLING_SECONDS = 3 * CALL_SECONDS
_RECALL_SECONDS = 10.0

log = logging.getLogger("rescind.rivals")


def access_at(store: Store, settings: BrokerSettings) -> Callable[[], Access]:
    """As it was last renewed, and never another broker's."""
    return lambda: (
        next((v for v in store.brokers if v.url == settings.url), settings).credentials.access
    )


class SingleInstanceLink(MqttLink):
    """Calls for a rival before every connection.

    Unless it is `patient`, the first call goes on until `connect`.
    """

    _longest_pause = 1.0  # after an outage, be back before a newcomer has ended its call

    def __init__(
        self,
        store: Store,
        rivals: SplitBrainGuard,
        settings: BrokerSettings | None = None,
        queue: FairQueue | None = None,
        on_rival: Callable[[], None] = lambda: None,
        patient: bool = False,
    ) -> None:
        fleet, settings = store.config.fleet, settings or store.broker_settings
        self._guard, self._on_rival, self._is_patient = rivals, on_rival, patient
        self._holds_port = settings.is_embedded  # which no rival can then have
        self._notes, self._settled = FairQueue(NOTES_A_SECOND), 0.0
        self._calling, self._wanted = threading.Event(), threading.Event()
        self._unasked: Outage | None = None  # why the last call could not be made
        if patient:
            self._wanted.set()
        super().__init__(
            broker_files.coordinators_broker(settings),
            f"{fleet.id}-{COORDINATOR}",
            fleet.topics.inbox(COORDINATOR),
            access_at(store, settings),
            patient=patient,
            queue=queue,
        )
        # A thread of its own answers, however long the work in hand keeps the service busy.
        threading.Thread(target=self._answer_calls, daemon=True).start()

    def connect(self) -> None:
        self._wanted.set()
        self._tried.wait()
        self._guard.require_none()
        if not (self._settled or self._is_patient):
            super()._await_broker()

    def publish(self, topic: str, packet: bytes) -> None:
        if (unsettled := self._settled - self.now()) > 0:
            time.sleep(unsettled)
        if not self._guard.found:
            super().publish(topic, packet)

    def close(self) -> None:
        self._closed.set()
        self._wanted.set()
        super().close()

    def _await_broker(self) -> None:
        while not self._calling.wait(0.01):
            if self._tried.is_set():
                return super()._await_broker()

    def _hold(self, node: Node) -> float:
        if not self._holds_port:
            try:
                self._unasked = self._guard.call(
                    node,
                    self._access(),
                    self._timeout,
                    on_reached=self._calling.set,
                    may_end=self._wanted.is_set,
                )
            except Unreachable as error:
                self._note(error.outage)
                return 0.0
        if self._guard.found:
            self._give_way()
        if self._closed.is_set():
            return 0.0
        self._guard.take_office()
        return super()._hold(node)

    def _note(self, outage: Outage | None) -> None:
        if outage is None:
            if self._unasked and not self._settled:
                log.warning(
                    "the broker takes no guest (%s), so a second coordinator may go unnoticed",
                    self._unasked.detail,
                )
            self._settled = self.now() + (0 if self._holds_port else _SETTLING_SECONDS)
        super()._note(outage)

    def _deliver(self, topic: str, packet: bytes) -> None:
        if packet.startswith(MARK):
            self._notes.put(topic, packet)
        else:
            super()._deliver(topic, packet)

    def _answer_calls(self) -> None:
        recall = self.now() + _RECALL_SECONDS
        while not self._closed.is_set():
            if isinstance(packet := self._notes.take(1.0), bytes):
                self._guard.hear(packet, super().publish)
            if self._guard.found:
                self._give_way()
            elif self.now() > recall:
                recall = self.now() + _RECALL_SECONDS
                self._guard.call_in_office(super().publish)

    def _give_way(self) -> None:
        if session := self._session:
            let_drain(session)
        self._closed.set()
        self._tried.set()
        self._on_rival()
