"""Follow the fleet to another broker, and stay with the old one until the new one has worked."""

import logging
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.storage.database import Records
from edge_sdk.store.folder import DeviceStore
from protocol.crypto import certificates
from protocol.errors import RescindError
from protocol.transport.broker import Access
from protocol.transport.link import Link
from protocol.wire.channel import Backoff, Channel
from protocol.wire.messages import Relocation
from protocol.wire.ticket import broker_digest

_TRIAL_SECONDS = 30.0  # for the coordinator to answer through the new broker
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 900.0

log = logging.getLogger("rescind.agent")


class Connect(Protocol):
    def __call__(self, broker: str, access: Callable[[], Access], *, patient: bool) -> Link: ...


class Destination(Struct, frozen=True):
    broker: str
    access: Access

    @property
    def awaits_certificate(self) -> bool:
        return bool(self.access.key and not self.access.certificate)


class Mover:
    """The order is stored, so that a device that was told once goes on trying without being asked.

    Without `connect` it only stores the order.
    """

    def __init__(self, store: DeviceStore, channel: Channel, connect: Connect | None) -> None:
        self.failure = ""
        self._store, self._channel, self._connect = store, channel, connect
        self._brokers = Records(store.database, "meta", Destination)
        self._wanted = self._brokers.get("next broker")
        self._retry: Backoff | None = None
        self._trial_ends: float | None = None

    @property
    def broker(self) -> bytes:
        return b"" if self._trial_ends else broker_digest(self._store.fleet.broker)

    @property
    def tls_key(self) -> str:
        wanted = self._wanted
        if wanted and wanted.access.key:
            return certificates.public_half(wanted.access.key)
        return ""

    def hear(self, order: Relocation | None) -> None:
        """From a fresh answer of the coordinator's."""
        is_elsewhere = order and order.broker != self._store.fleet.broker
        wanted = self._destination(order) if order and is_elsewhere else None
        if self._trial_ends and wanted and wanted == self._wanted:
            return self._settle(wanted)
        if wanted != self._wanted:
            self._want(wanted)
        if self._trial_ends:
            self._fall_back("")

    def step(self) -> None:
        wanted, now = self._wanted, self._channel.link.now()
        if self._trial_ends:
            if now > self._trial_ends:
                self._fall_back("the broker let it in, but the coordinator did not answer there")
        elif wanted and not wanted.awaits_certificate and (not self._retry or self._retry.due(now)):
            self._retry = self._retry or Backoff(now, _FIRST_PAUSE, _LONGEST_PAUSE)
            self._try(wanted)

    def _destination(self, order: Relocation) -> Destination:
        access, wanted, former = order.access, self._wanted, self._brokers.get("former broker")
        if order.is_certified:
            kept = wanted.access.key if wanted and wanted.broker == order.broker else ""
            access = replace(access, key=kept or certificates.new_key())
        # Sent back, it needs a password that the coordinator has never kept.
        if former and (former.broker, former.access.username) == (order.broker, access.username):
            access = replace(access, password=access.password or former.access.password)
        return Destination(order.broker, access)

    def _want(self, wanted: Destination | None) -> None:
        with self._store.change():
            if wanted:
                self._brokers["next broker"] = wanted
            else:
                del self._brokers["next broker"]
        self._wanted, self._retry, self.failure = wanted, None, ""

    def _try(self, wanted: Destination) -> None:
        if self._connect is None:
            return
        with self._store.change():  # so that no earlier answer passes for one through that broker
            pass
        try:
            link = self._connect(wanted.broker, lambda: self._access_at(wanted), patient=False)
        except RescindError as error:
            return self._fail(str(error))
        self._use(link)
        self._trial_ends = link.now() + _TRIAL_SECONDS

    def _access_at(self, tried: Destination) -> Access:
        """Once it has settled there, certificates are renewed in the store."""
        store = self._store
        return store.access() if store.fleet.broker == tried.broker else tried.access

    def _settle(self, wanted: Destination) -> None:
        store = self._store
        with store.change():
            self._brokers["former broker"] = Destination(store.fleet.broker, store.access())
            del self._brokers["next broker"]
            store.fleet = replace(store.fleet, broker=wanted.broker)
            store.accesses["access"] = wanted.access
        self._wanted, self._trial_ends, self.failure = None, None, ""
        log.info("moved to the broker at %s", wanted.broker)

    def _fall_back(self, why: str) -> None:
        self._trial_ends = None
        self._fail(why)
        if self._connect:
            self._use(self._connect(self._store.fleet.broker, self._store.access, patient=True))

    def _fail(self, why: str) -> None:
        if why and why[:500] != self.failure:
            log.warning("staying with the old broker for now: %s", why)
        self.failure = why[:500]

    def _use(self, link: Link) -> None:
        earlier, self._channel.link = self._channel.link, link
        earlier.close()
