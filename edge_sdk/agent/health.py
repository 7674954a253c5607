"""What a device tells of its own state, and when that is worth a hello of its own."""

import shutil
import time

from edge_sdk.store import activity, sample
from edge_sdk.store.folder import DeviceStore
from protocol.wire.messages import LOW_DISK, STARVED_SECONDS, Health

_LOOK_SECONDS = 10.0


class HealthNews:
    def __init__(self, store: DeviceStore) -> None:
        self._store, self._next_look = store, 0.0
        self._told: object = None

    def tell(self) -> Health:
        store = self._store
        is_following, idle, free = self._vitals()
        self._told = _gist(is_following, idle, free)
        rows = store.rows.distinct() - sample.size(store)
        return Health(max(0, int(time.time())), is_following, idle, free, rows, store.limits.rows)

    def look(self, now: float) -> bool:
        """Whether it has begun or ceased to be in trouble."""
        if now < self._next_look or self._told is None:
            return False
        self._next_look = now + _LOOK_SECONDS
        return _gist(*self._vitals()) != self._told

    def _vitals(self) -> tuple[bool, int | None, int]:
        folder = self._store.folder
        free = int(float(f"{shutil.disk_usage(folder).free >> 20:.2g}"))  # so it seldom changes
        return activity.is_following(folder), activity.idle_seconds(folder), free


def _gist(is_following: bool, idle: int | None, free: int) -> object:
    return is_following, idle is None or idle > STARVED_SECONDS, free < LOW_DISK
