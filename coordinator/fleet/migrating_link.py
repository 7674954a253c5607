"""The coordinator's link to its broker, and during a move to the old one as well."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from coordinator.fleet.embedded_broker import PortTaken, embedded_broker
from coordinator.fleet.pki import broker_files
from coordinator.fleet.single_instance import SingleInstanceLink, access_at
from coordinator.fleet.split_brain import MARK, SplitBrainGuard
from coordinator.store.folder import Store
from coordinator.store.records import BrokerSettings
from protocol.transport.broker import Access, Node
from protocol.transport.fair_queue import FairQueue
from protocol.transport.link import Connected, Outage
from protocol.transport.mqtt import DEVICE_ALLOWANCE, MqttLink, Unreachable
from protocol.wire.topics import COORDINATOR

_LOOK_SECONDS = 0.5
_LOOPBACK_SECONDS = 2.0


class _Route(NamedTuple):
    main: str
    old: str | None


class _OldLink(MqttLink):
    def _deliver(self, topic: str, packet: bytes) -> None:
        if not packet.startswith(MARK):  # both addresses may lead to one broker
            super()._deliver(topic, packet)


class MigratingLink:
    """It follows the store, in which another process may begin or end a move."""

    def __init__(self, store: Store) -> None:
        self._store, self._queue = store, FairQueue(DEVICE_ALLOWANCE)
        self._guard = SplitBrainGuard(store)
        self._embedded: dict[str, ExitStack] = {}
        self._old: MqttLink | None = None
        self._stop_work: Callable[[], None] = lambda: None
        self._route, self._next_look = self._wanted(), 0.0
        with ExitStack() as undo:
            undo.callback(self._embed, [])
            self._embed(store.brokers)
            # During a move, either broker alone is worth serving.
            self._main = self._open_main(patient=store.move is not None)
            undo.pop_all()

    def connect(self) -> None:
        self._main.connect()
        self._old = self._open_old()

    def run_alone(self, loop: Callable[[threading.Event], None], stop: threading.Event) -> None:
        """A rival that turns up later ends the loop as a shutdown would, and is then raised."""
        self._stop_work = stop.set
        self._guard.require_none()
        loop(stop)
        self._guard.require_none()

    @property
    def outage(self) -> Outage | None:
        return self._main.outage

    @property
    def turned_away(self) -> int:
        return self._queue.turned_away

    @property
    def is_sending(self) -> bool:
        return self._main.is_sending or bool(self._old and self._old.is_sending)

    def publish(self, topic: str, packet: bytes) -> None:
        self._main.publish(topic, packet)
        device = topic.rpartition("/")[2]
        if self._old and (member := self._store.members.get(device)) and member.pending:
            self._old.publish(topic, packet)

    def receive(self, timeout: float) -> bytes | Connected | None:
        event = self._queue.take(max(timeout, 0))
        # Before a hello is answered, or its device might be sent to a broker that is not served.
        if self.now() >= self._next_look or (event and self._store.move):
            self._next_look = self.now() + _LOOK_SECONDS
            self._follow_store()
        return event

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        for link in filter(None, (self._old, self._main)):
            link.close()
        self._embed([])

    def _wanted(self) -> _Route:
        new, *others = self._store.brokers
        if not others:
            return _Route(new.url, None)
        if broker_files.own_node(new) and broker_files.own_node(others[0]):
            return _Route(others[0].url, None)  # one Mosquitto, which takes a login only once
        return _Route(new.url, others[0].url)

    def _follow_store(self) -> None:
        earlier, self._route = self._route, self._wanted()
        if self._route == earlier:
            return
        if self._old:
            self._old.close()
        if is_another := self._route.main != earlier.main:
            self._main.close()
        broker_files.refresh(self._store)
        self._embed(self._store.brokers)
        if is_another:
            self._main = self._open_main(patient=True)
        self._old = self._open_old()

    def _open_main(self, *, patient: bool) -> SingleInstanceLink:
        settings = next(each for each in self._store.brokers if each.url == self._route.main)
        return SingleInstanceLink(
            self._store, self._guard, settings, self._queue, lambda: self._stop_work(), patient
        )

    def _open_old(self) -> MqttLink | None:
        if not (self._route.old and (move := self._store.move)):
            return None
        fleet = self._store.config.fleet
        return _OldLink(
            broker_files.coordinators_broker(move.old),
            f"{fleet.id}-{COORDINATOR}.old",
            fleet.topics.inbox(COORDINATOR),
            access_at(self._store, move.old),
            patient=True,
            queue=self._queue,
        )

    def _embed(self, all_settings: list[BrokerSettings]) -> None:
        wanted = {settings.url for settings in all_settings if settings.is_embedded}
        for url in self._embedded.keys() - wanted:
            self._embedded.pop(url).close()
        for url in wanted - self._embedded.keys():
            stack = ExitStack()
            try:
                stack.enter_context(embedded_broker(url))
            except PortTaken:
                with suppress(Unreachable):  # then something else has the port
                    self._guard.call(Node.parse(url), Access(), _LOOPBACK_SECONDS)
                self._guard.require_none()
                raise
            self._embedded[url] = stack
