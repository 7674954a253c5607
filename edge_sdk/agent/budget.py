"""The bytes that a device has moved today, by its own clock in UTC."""

import time

from msgspec import Struct

from edge_sdk.common.storage.database import Records
from edge_sdk.store.folder import DeviceStore

_SAVED_EVERY = 2**16  # bytes; so a crash forgets little, and a memory card is not worn out


class _Usage(Struct, frozen=True):
    day: int
    bytes: int


class Budget:
    def __init__(self, store: DeviceStore) -> None:
        self._store, self._stored = store, Records(store.database, "meta", _Usage)
        self._usage = self._stored.get("usage") or _Usage(0, 0)
        self._counted = self._saved = 0

    @property
    def today(self) -> int:
        return self._usage.bytes if self._usage.day == _day() else 0

    @property
    def spent(self) -> bool:
        return 0 < self._store.limits.bytes_per_day <= self.today

    def count(self, moved: int) -> None:
        """`moved` is the running total of this process."""
        self._usage, self._counted = _Usage(_day(), self.today + moved - self._counted), moved
        if moved - self._saved >= _SAVED_EVERY:
            self.save()

    def save(self) -> None:
        self._stored["usage"], self._saved = self._usage, self._counted


def _day() -> int:
    return int(time.time() // 86_400)
