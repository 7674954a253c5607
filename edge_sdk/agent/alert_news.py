"""When a device's alert counts go into its hello: only if they have changed, and not too often."""

from edge_sdk.store import alert_counts
from edge_sdk.store.folder import DeviceStore
from protocol.wire.messages import AlertCount

_PAUSE = 300.0


class AlertNews:
    def __init__(self, store: DeviceStore) -> None:
        self.untold: list[AlertCount] | None = None
        self._store = store
        self._told: list[AlertCount] | None = None
        self._looked: tuple[int, float] | None = None

    def look(self, revision: int, now: float) -> bool:
        """Whether there is news. Opting out and wiping change the revision, so count at once."""
        if self._looked == (look := (revision, now // _PAUSE)):
            return False
        counts, self._looked = (
            [AlertCount(*each) for each in alert_counts.recent(self._store)],
            look,
        )
        self.untold = None if counts == self._told else counts
        return self.untold is not None

    def acknowledge(self) -> None:
        if self.untold is not None:
            self._told, self.untold = self.untold, None
