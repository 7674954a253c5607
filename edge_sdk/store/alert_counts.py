"""How many alerts of each class a device raised in each hour, if it has agreed to tell."""

import time
from collections import Counter
from contextlib import closing, suppress

from edge_sdk.store import alert_counts
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.journal import DATABASE, Journal, existing
from protocol.errors import RescindError
from protocol.wire.messages import AlertCount

HOURS, MOST_ENTRIES = 48, 2000
_PAUSE = 300.0


def add(journal: Journal, store: DeviceStore, names: list[str]) -> None:
    """One name for each alert. They count for the present hour, whatever the flows' own times."""
    hour, execute = _hour(), journal.database.execute
    with journal.database.transaction():  # which opting out and wiping wait for
        if not (names and _is_shared(store)):
            return
        execute("DELETE FROM counts WHERE hour NOT BETWEEN ? AND ?", hour - HOURS + 1, hour + HOURS)
        for name, alerts in Counter(names).items():
            execute(
                "INSERT INTO counts VALUES (?, ?, ?) "
                "ON CONFLICT (hour, class) DO UPDATE SET alerts = alerts + excluded.alerts",
                *(hour, name, alerts),
            )


def recent(store: DeviceStore) -> list[tuple[int, str, int]]:
    """Hours since 1970, classes and their alerts, in order. If they are too many, the latest."""
    if not (_is_shared(store) and (model := store.model()) and (store.folder / DATABASE).exists()):
        return []
    # A follower may have counted one more batch by the model before.
    hour, forgotten = _hour(), {model.classes.names[index] for index in model.classes.masked}
    with suppress(RescindError, OSError), closing(existing(store.folder)) as database:
        latest = database.execute(
            "SELECT * FROM counts WHERE hour BETWEEN ? AND ? ORDER BY 1 DESC, 2 DESC LIMIT ?",
            *(hour - HOURS + 1, hour, MOST_ENTRIES),
        )
        return [entry for entry in reversed(latest) if entry[1] not in forgotten]
    return []


def _is_shared(store: DeviceStore) -> bool:
    return store.limits.share_alerts and not store.state.removed


def _hour() -> int:
    return int(time.time() // 3600)


class AlertNews:
    """The counts go into a hello only if they have changed, and not too often."""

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
