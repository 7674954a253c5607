"""What the API's routes and the console's pages have in common."""

import ipaddress
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from starlette.requests import Request

from coordinator.access.tokens import Tokens
from coordinator.http.bodies import Body
from coordinator.http.clerk import Caller, Clerk
from coordinator.http.desk import only_look
from coordinator.http.doorkeeper import Doorkeeper
from coordinator.http.limits import Lane
from coordinator.http.operations import Operation
from coordinator.store.folder import Store
from protocol.origins import address


class Office:
    def __init__(self, folder: Path, compute: str = "auto", behind_proxy: bool = False) -> None:
        store = only_look(Store(folder))
        self.folder, self.fleet, self.behind_proxy = folder, store.config.fleet.id, behind_proxy
        self.doorkeeper = Doorkeeper(Tokens(store.database))
        self.clerk = Clerk(folder, compute)
        self.looks, self.studies, self.changes = Lane(2), Lane(4), Lane(8)

    @contextmanager
    def look(self) -> Iterator[Store]:
        store = only_look(Store(self.folder))
        with closing(store.database):
            yield store

    def address_of(self, request: Request) -> str:
        """A client can write what it likes before the entry that the proxy adds."""
        forwarded = request.headers.getlist("x-forwarded-for") if self.behind_proxy else []
        last = ",".join(forwarded).rpartition(",")[2].strip()[:64]
        if packed := address(last):  # without the port, which some proxies add
            return str(ipaddress.ip_address(packed))
        return last or (request.client.host if request.client else "")

    async def perform(self, caller: Caller, operation: Operation, body: Body, key: str = "") -> Any:
        lane = self.looks if operation.role == "viewer" else self.studies
        if operation.is_change(asdict(body)):
            lane = self.changes
        return await lane.run(partial(self.clerk.perform, caller, operation, body, key))
