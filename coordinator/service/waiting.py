"""Wait for the serving process, which may be another one, to do work that has been stored."""

import time
from collections.abc import Callable
from typing import TypeVar, cast

from coordinator.reports import RequestReport, RunReport
from coordinator.store.errands import Errand
from coordinator.store.folder import Store
from edge_sdk.common.background import Background
from edge_sdk.common.storage.files import is_locked
from protocol.errors import Unavailable, WrongState

Report = TypeVar("Report", RunReport, RequestReport)
Asked = TypeVar("Asked", bound=Errand)

_POLL_SECONDS = 0.1
_ENDED = ("published", "rejected", "held", "discarded", "awaiting", "deployed", "failed")


class Waiter:
    def __init__(self, store: Store) -> None:
        self.service: Background | None = None  # if this process is the one
        self._store = store

    @property
    def is_served(self) -> bool:
        return is_locked(self._store.folder)

    def require_service(self) -> None:
        if not self.is_served:
            raise Unavailable(f"nobody serves {self._store.folder}; start `rescind serve` first")

    def follow(
        self, look: Callable[[], Report], on_progress: Callable[[Report], object] | None
    ) -> None:
        while (report := look()).state not in _ENDED:
            self._pause()
            if on_progress:
                on_progress(report)

    def answer(self, asked: Asked) -> Asked:
        errands = self._store.errands
        errands.ask(asked)
        try:
            while errand := errands.get(asked.token):
                if errand.is_done:
                    return cast(Asked, errand)
                self._pause()
            raise WrongState("a new model came between; try again")
        finally:
            del errands[asked.token]

    def _pause(self) -> None:
        if self.service:
            self.service.wait(0)
        if not self.is_served:
            raise Unavailable("the work is stored, but nobody serves; `rescind serve` will do it")
        time.sleep(_POLL_SECONDS)
