"""What the API's routes and the console's pages have in common."""

import ipaddress
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from starlette.requests import Request

from coordinator.operations.command import Command
from coordinator.operations.executor import Executor
from coordinator.server.auth import Authenticator
from coordinator.server.limits import WorkerPool
from coordinator.store.changes import Author
from coordinator.store.folder import Store
from protocol.origins import address

T = TypeVar("T")


class AppState:
    def __init__(self, folder: Path, compute: str = "auto", behind_proxy: bool = False) -> None:
        store = Store(folder).for_reading()
        self.folder, self.fleet, self.behind_proxy = folder, store.config.fleet.id, behind_proxy
        self.authenticator, self._compute = Authenticator(store.tokens), compute
        self.looks, self.studies, self.changes = WorkerPool(2), WorkerPool(4), WorkerPool(8)

    @contextmanager
    def look(self, groups: Sequence[str] = ()) -> Iterator[Store]:
        store = Store(self.folder)
        with closing(store.database):
            yield store.confined_to(groups) if groups else store.for_reading()

    def address_of(self, request: Request) -> str:
        """A client can write what it likes before the entry that the proxy adds."""
        forwarded = request.headers.getlist("x-forwarded-for") if self.behind_proxy else []
        last = ",".join(forwarded).rpartition(",")[2].strip()[:64]
        if packed := address(last):  # without the port, which some proxies add
            return str(ipaddress.ip_address(packed))
        return last or (request.client.host if request.client else "")

    def execute(self, command: Command[T], author: Author, secret: str, key: str) -> T:
        """Each call opens the folder anew, and so sees a key or a broker that has changed."""
        executor = Executor.open(self.folder, author, self._compute)
        with closing((store := executor.context.store).database):
            if command.spec.role == "viewer":
                store.for_reading()
            return executor.run_once(command, secret, key)

    def pool_for(self, command: Command[Any]) -> WorkerPool:
        if command.is_change:
            return self.changes
        return self.looks if command.spec.role == "viewer" else self.studies
