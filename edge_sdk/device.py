"""The SDK's front door."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from edge_sdk import joining, withdrawing
from edge_sdk.agent import Agent
from edge_sdk.background import Background
from edge_sdk.budget import Budget
from edge_sdk.detection import Detection, detect
from edge_sdk.doctor import Finding, await_contact, examine
from edge_sdk.files import FolderBusy, StrPath, exclusive, is_locked, read_bounded, require_empty
from edge_sdk.readers.arrays import is_array_file, read_arrays
from edge_sdk.readers.flows import BadRow, Batch, flows_from_mappings, read_flows, refuse
from edge_sdk.readers.labels import class_index, label_indices
from edge_sdk.store import DeviceStore, Limits, Pending, model_without_database, receipt_path
from protocol.arrays import Ints
from protocol.encoder import Flows
from protocol.errors import RescindError, StorageFault
from protocol.keys import Identity
from protocol.model import Model
from protocol.mqtt import MqttLink, Unreachable
from protocol.ticket import Ticket

T = TypeVar("T")
Source = StrPath | Iterable[Mapping[str, object]]

_TICK = 0.2

log = logging.getLogger("rescind.device")


class Added(Struct, frozen=True):
    rows: int  # newly stored
    known: int  # held already
    forgotten: int  # left out, because their class was forgotten


class DeviceStatus(Struct, frozen=True):
    name: str
    fleet: str
    broker: str
    running: bool
    removed: bool
    model: str | None
    rows: dict[str, int]
    withdrawals: list[Pending]
    receipts: list[str]
    limits: Limits
    bytes_today: int


class Device:
    """One gateway's part in a fleet. `score`, `add` and `status` are safe from any thread.

    `on_model` gets each new model's version and `on_receipt` each new receipt's path, both on
    the agent's thread. As a context manager, the device runs its agent in the background.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        on_model: Callable[[str], object] | None = None,
        on_receipt: Callable[[Path], object] | None = None,
    ) -> None:
        self._folder = Path(folder)
        with suppress(StorageFault):  # a full disk must not stop detection
            _ = self._store
        self._on_model, self._on_receipt = on_model, on_receipt
        self._agent: Background | None = None

    @classmethod
    def join(cls, ticket: StrPath, folder: StrPath, *, timeout: float = 30.0) -> "Device":
        """Spend a ticket to create a device folder. The coordinator must be serving."""
        parsed = Ticket.from_bytes(read_bounded(ticket, 2**20))
        require_empty(Path(folder))
        with closing(_connect_with(parsed)) as link:
            joining.join(parsed, Path(folder), link, Identity.generate(), timeout)
        return cls(folder)

    def add(self, source: Source, *, label: str | None = None) -> Added:
        """Store labelled flows from a file or from mappings: all of them, or none."""
        model, rows = self._model(), self._store.rows
        fixed = None if label is None else class_index(model.classes, label)
        seen = forgotten = 0

        def labelled() -> Iterator[tuple[Flows, Ints]]:
            nonlocal seen, forgotten
            for batch in self._read(source, model, labelled=fixed is None):
                if fixed is None:
                    labels = label_indices(batch, model.classes)
                else:
                    labels = np.full(len(batch.flows), fixed)
                live = ~np.isin(labels, model.classes.masked)
                seen, forgotten = seen + len(live), forgotten + int((~live).sum())
                yield batch.flows[live], labels[live]

        with rows.staged(labelled()) as staged, self._store.change() as state:
            if state.removed or any(
                pending.withdrawal.scope == "device" for pending in self._store.withdrawals.values()
            ):
                raise RescindError("this device has left its fleet; join again with a new ticket")
            held, most = rows.distinct(), self._store.limits.rows
            added = rows.merge(staged)
            if (merged := rows.distinct()) > max(held, most):
                raise RescindError(
                    f"this device may store {most:,} distinct rows, and would hold "
                    f"{merged:,}; nothing was added, so add fewer or see "
                    "`rescind-edge limits`"
                )
            rows.delete_classes(self._model().classes.masked)  # one may have been forgotten since
        return Added(added, seen - forgotten - added, forgotten)

    def score(self, flows: Iterable[Mapping[str, object]]) -> list[Detection]:
        """A detection for each flow, given as a mapping from column name to value."""
        return list(self._detections(flows, refuse))

    def detect(
        self, file: StrPath, *, on_bad_row: Callable[[RescindError], None] | None = None
    ) -> Iterator[Detection]:
        """A detection for each row of a file. A bad row raises, unless `on_bad_row` takes it."""
        return self._detections(file, on_bad_row or refuse)

    def withdraw(self, rows: Source | None = None, *, timeout: float | None = None) -> Path:
        """Ask to be forgotten, wholly or for some rows, and wait for the receipt.

        The request outlives a timeout or a crash, and calling again resumes the wait.
        """
        if rows is None:
            name = withdrawing.withdraw_device(self._store)
        else:
            name = withdrawing.withdraw_rows(
                self._store, self._read(rows, self._model(), labelled=False)
            )
        with self._any_agent():
            return self._await_receipt(name, timeout)

    def status(self) -> DeviceStatus:
        store, model = self._store, self._store.model()
        names = model.classes.names if model else []
        counts = store.rows.counts(len(names), training_only=False)
        return DeviceStatus(
            name=store.profile.name,
            fleet=store.profile.fleet.id,
            broker=store.profile.fleet.broker,
            running=is_locked(store.folder),
            removed=store.state.removed,
            model=str(model.version) if model else None,
            rows={name: count for name, count in zip(names, counts, strict=True) if count},
            withdrawals=store.withdrawals.values(),
            receipts=sorted(map(str, (store.folder / "receipts").glob("*.json"))),
            limits=store.limits,
            bytes_today=Budget(store).today,
        )

    def limit(
        self,
        *,
        threads: int | None = None,
        rows: int | None = None,
        bytes_per_day: int | None = None,
    ) -> Limits:
        """Change the limits that are given, also for a running agent. Returns them all."""
        changes = {}
        for name, value, least, most in (
            ("threads", threads, 1, 1024),
            ("rows", rows, 1, 2**40),
            ("bytes_per_day", bytes_per_day, 0, 2**60),
        ):
            if value is not None:
                if not isinstance(value, int) or not least <= value <= most:
                    raise RescindError(f"{name} must be a whole number from {least} to {most:,}")
                changes[name] = int(value)
        if changes:
            with self._store.database.transaction():
                self._store.chosen_limits["limits"] = replace(self._store.limits, **changes)
        return self._store.limits

    def doctor(self, *, timeout: float = 10.0) -> list[Finding]:
        """Try each link from here to the coordinator."""
        with self._any_agent():
            contact = await_contact(self._store, timeout)
        return examine(self._store, contact)

    def start(self) -> None:
        """Run the agent in the background. It keeps trying while the broker is out of reach."""
        store = self._store
        with ExitStack() as stack:
            stack.enter_context(
                exclusive(store.folder, f"an agent already runs in {store.folder}; stop it first")
            )
            store.database.check()
            fleet, name = store.profile.fleet, store.profile.name
            inbox = fleet.topics.inbox(name)
            link = MqttLink(fleet.broker, f"{fleet.id}-{name}", inbox, store.access, patient=True)
            agent = Agent(store, stack.enter_context(closing(link)))
            agent.on_model = lambda model: _call_back(self._on_model, str(model.version))
            agent.on_receipt = lambda path: _call_back(self._on_receipt, path)

            def loop(stop: threading.Event) -> None:
                while not stop.is_set():
                    agent.step(_TICK)

            self._agent = Background(loop, stack.pop_all())

    def wait(self) -> None:
        """Block until the agent is stopped, and raise if it failed."""
        if agent := self._agent:
            agent.wait()

    def stop(self) -> None:
        agent, self._agent = self._agent, None
        if agent:
            agent.stop()

    def __enter__(self) -> "Device":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @cached_property
    def _store(self) -> DeviceStore:
        return DeviceStore(self._folder)

    def _detector(self) -> tuple[Model, int]:
        """The model in service, and its threads."""
        try:
            return self._model(), self._store.limits.threads
        except StorageFault:
            return model_without_database(self._folder), 1

    @contextmanager
    def _any_agent(self) -> Iterator[None]:
        """One runs during the block, in this process or another."""
        with ExitStack() as stack:
            if self._agent is None:
                with suppress(FolderBusy):
                    stack.enter_context(self)
            yield

    def _model(self) -> Model:
        if model := self._store.model():
            return model
        if self._store.state.removed:
            raise RescindError("this device was removed from its fleet; join with a new ticket")
        raise RescindError("this device has no model yet; let `rescind-edge run` fetch it")

    def _detections(
        self, source: Source, on_bad_row: Callable[[BadRow], None]
    ) -> Iterator[Detection]:
        for batch in self._read(source, self._detector()[0], labelled=False, on_bad_row=on_bad_row):
            model, threads = self._detector()
            yield from detect(model, batch.flows, batch.lines, threads)

    @staticmethod
    def _read(
        source: Source,
        model: Model,
        *,
        labelled: bool,
        on_bad_row: Callable[[BadRow], None] = refuse,
    ) -> Iterator[Batch]:
        schema = model.encoder.schema
        is_file = isinstance(source, str | os.PathLike)
        if bool(schema.shape) != (is_file and is_array_file(str(source))):
            form = ".npz files of arrays" if schema.shape else "tables of flows, not arrays"
            raise RescindError(f"this fleet takes {form}; give rows like those it was created with")
        if isinstance(source, str | os.PathLike):
            if schema.shape:
                return read_arrays(source, schema, labelled=labelled)
            return read_flows(source, schema, labelled=labelled, on_bad_row=on_bad_row)
        return flows_from_mappings(source, schema, labelled=labelled, on_bad_row=on_bad_row)

    def _await_receipt(self, withdrawal: str, timeout: float | None) -> Path:
        started = time.monotonic()
        while (pending := self._store.withdrawals[withdrawal]).state != "deployed":
            if pending.state == "failed":
                raise RescindError(
                    f"request {pending.request} is unmet: {pending.note}; the rows stay out of "
                    f"training, and the operator can run `rescind retry {pending.request}`"
                )
            if timeout is not None and time.monotonic() - started > timeout:
                raise RescindError(
                    f"no receipt after {timeout:g} s (the request is {pending.state}); "
                    "it stands, so withdraw again to go on waiting"
                )
            if self._agent:
                self._agent.wait(0)
            time.sleep(_TICK / 4)
        return receipt_path(self._store.folder, pending.request)


def _connect_with(ticket: Ticket) -> MqttLink:
    fleet, name = ticket.fleet, ticket.device
    try:
        return MqttLink(
            fleet.broker, f"{fleet.id}-{name}.join", fleet.topics.inbox(name), lambda: ticket.access
        )
    except Unreachable as error:
        if error.outage.stage != "TLS":
            raise
        raise RescindError(
            f"the broker at {fleet.broker} does not take this ticket: {error.outage.detail}; "
            f"it may have expired or been replaced, so ask for a new one (`rescind enroll {name}`)"
        ) from error


def _call_back(callback: Callable[[T], object] | None, news: T) -> None:
    try:
        if callback:
            callback(news)
    except Exception:  # the host program's fault must not take the agent down
        log.exception("a callback failed")
