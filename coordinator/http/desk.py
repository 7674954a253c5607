"""A `Coordinator` for callers who share no disk with it, and cannot wait in a call."""

import io
import tempfile
import zipfile
from pathlib import Path
from typing import Any, TypeVar

from coordinator import reports
from coordinator.access.changes import Change, ChangeLog
from coordinator.api import Coordinator
from coordinator.http.bodies import AddedRows, Page
from coordinator.store.folder import Store
from edge_sdk.common.verification import BUNDLED_CERTIFICATE
from protocol.errors import NotFound, RescindError, WrongState

T = TypeVar("T")

_BAD_ROWS_TOLD = 10


def only_look(store: Store) -> Store:
    """Its transactions then take no lock for writing, so no viewer keeps the service waiting."""
    store.database.execute("PRAGMA query_only = ON")
    store.database.read_only = True
    return store


class Desk(Coordinator):
    @property
    def store(self) -> Store:
        return self._store

    def take_role(self, role: str) -> None:
        if role == "viewer":
            only_look(self._store)

    def act_for(self, role: str) -> None:
        """That of the caller, who may have a higher one than the call needs."""
        self._act_as(role)

    def close(self) -> None:
        self._store.database.close()

    def run(self, run: int) -> reports.RunReport:
        if (record := self._store.runs.get(run)) is None:
            raise NotFound(f"there is no training run {run}")
        return reports.run(record)

    def request(self, request: int) -> reports.RequestReport:
        return reports.request(self._store, self._store.request(request))

    def receipt(self, request: int) -> bytes:
        if not (latest := (record := self._store.request(request)).latest):
            raise WrongState(f"request {request} is {record.state}, and has no receipt yet")
        return latest.receipt

    def certificate(self, request: int) -> bytes:
        return self._exported(request)[BUNDLED_CERTIFICATE]

    def _exported(self, request: int, with_model: bool = False) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as scratch:
            self.export(request, folder := Path(scratch, "bundle"), with_model=with_model)
            return {file.name: file.read_bytes() for file in sorted(folder.iterdir())}

    def bundle(self, request: int, with_model: bool) -> bytes:
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in self._exported(request, with_model).items():
                archive.writestr(f"request-{request}/{name}", content)
        return packed.getvalue()

    def report_page(self) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            self.report(file := Path(scratch, "report.html"))
            return file.read_bytes()

    def tickets(
        self, names: list[str], replace: bool, broker_user: str, broker_password: str
    ) -> dict[str, bytes]:
        with tempfile.TemporaryDirectory() as scratch:
            written = self.enroll(
                *names, into=scratch, replace=replace, broker_user=broker_user,
                broker_password=broker_password,
            )  # fmt: skip
            return {path.stem: path.read_bytes() for path in written}

    def take_rows(
        self,
        source: Path,
        label: str | None,
        alerts: list[Path],
        skip_bad_rows: bool,
        **options: Any,
    ) -> AddedRows:
        told: list[str] = []

        def skip(problem: RescindError) -> None:
            if len(told) < _BAD_ROWS_TOLD:
                told.append(str(problem).removeprefix(f"{source}, "))

        on_bad_row = skip if skip_bad_rows else None
        added = self.add_rows(source, label=label, alerts=alerts, on_bad_row=on_bad_row, **options)
        return AddedRows(added, told)

    def changes(self, offset: int, limit: int) -> Page[Change]:
        log = ChangeLog(self._store.database)
        return Page(log.latest(offset, limit), len(log))

    def some_requests(self, offset: int, limit: int) -> Page[reports.RequestReport]:
        query = "SELECT key FROM requests ORDER BY key LIMIT ? OFFSET ?"
        numbers = self._store.database.execute(query, limit, offset)
        return Page([self.request(number) for (number,) in numbers], len(self._store.requests))

    def some_devices(self, offset: int, limit: int) -> Page[reports.DeviceReport]:
        return _page(self.devices(), offset, limit)

    def some_alerts(self, offset: int, limit: int) -> Page[reports.AlertReport]:
        return _page(self.alerts(), offset, limit)

    def some_models(self, offset: int, limit: int) -> Page[reports.ModelReport]:
        return _page(self.models(), offset, limit)

    def some_classes(self, offset: int, limit: int) -> Page[reports.ClassReport]:
        return _page(self.classes(), offset, limit)


def _page(items: list[T], offset: int, limit: int) -> Page[T]:
    return Page(items[offset : offset + limit], len(items))
