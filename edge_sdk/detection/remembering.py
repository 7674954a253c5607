"""Write what was reported to the journal: flows for `label`, and counts of alerts."""

import threading
import time
import weakref
from collections.abc import Callable

import numpy as np
from msgspec import Struct, field

from edge_sdk.common.readers.flows import BATCH_ROWS, Batch
from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.detection.answers import Answers
from edge_sdk.store import alert_counts, silences
from edge_sdk.store.folder import DeviceStore
from edge_sdk.store.journal import Journal
from protocol.model.encoder import Flows

_DELAY = 0.2  # seconds; `rescind-edge label` takes longer to start


class Answered(Struct, frozen=True):
    answers: Answers
    kept: dict[int, str]  # the places and ids of the flows that `label` should find
    at: float = field(default_factory=time.time)


def write(journal: Journal, store: DeviceStore, answered: list[Answered]) -> None:
    with journal.database.transaction():
        wiped = journal.wiped_at()
        answered = [each for each in answered if not each.at <= wiped <= time.time()]
        for alerted in (True, False):
            flows, origins, ids = [], list[RawOrigin](), list[str]()
            for answers, kept in ((each.answers, each.kept) for each in answered):
                if places := [place for place in kept if (place in answers.alerts) == alerted]:
                    flows.append(answers.batch.flows[np.array(places)])
                    origins += map(answers.origins.__getitem__, places)
                    ids += map(kept.__getitem__, places)
            if ids:
                chosen = Batch("", Flows.concatenate(flows), [], origins).with_origins()
                journal.remember(ids, chosen, store.screen, alerted=alerted)
        batches = [each.answers for each in answered]
        alert_counts.add(journal, store, [a.labels[place] for a in batches for place in a.alerts])
        silences.count(journal, (name for a in batches for name in a.silenced.values()))


class Backlog:
    """Gathers single flows, since a write for each would cost as much as the model does."""

    def __init__(self, save: Callable[[list[Answered]], None]) -> None:
        self._save, self._lock = save, threading.RLock()
        self._waiting, self._flows = list[Answered](), 0
        self._timer: threading.Timer | None = None
        with _registering:
            _backlogs.add(self)

    def add(self, answered: Answered) -> None:
        with self._lock:
            self._waiting.append(answered)
            self._flows += len(answered.answers.labels)
            if self._flows >= BATCH_ROWS or not (self._timer or self._start_timer()):
                self.flush()

    def flush(self) -> None:
        with self._lock:
            if self._timer:
                self._timer.cancel()
            waiting, self._waiting, self._flows, self._timer = self._waiting, [], 0, None
            if waiting:
                self._save(waiting)

    def _start_timer(self) -> bool:
        self._timer = threading.Timer(_DELAY, self.flush)
        self._timer.daemon = False  # so that the program waits for it before it ends
        try:
            self._timer.start()
        except RuntimeError:  # it is ending already
            return False
        return True


_backlogs, _registering = weakref.WeakSet[Backlog](), threading.Lock()


def flush_all() -> None:
    """Of this process, where another `Device` may have scored the flow."""
    with _registering:
        backlogs = list(_backlogs)
    for backlog in backlogs:
        backlog.flush()
