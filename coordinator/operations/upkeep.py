"""Commands that keep a fleet running: checks, backups, a new broker and a new key."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from coordinator.fleet import enrolment, moving
from coordinator.fleet.pki import broker_files, credentials
from coordinator.fleet.pki.broker_choice import SYSTEM, BrokerChoice
from coordinator.operations.command import Command, Context, Spec, Word
from coordinator.operations.uploads import Local, Upload
from coordinator.service import backups
from coordinator.status import doctor, reports
from coordinator.status.reports import KeyReport, MoveReport
from coordinator.store.folder import Store
from coordinator.store.queries import Probe
from edge_sdk.common.diagnosis import Diagnosis
from edge_sdk.common.storage.files import StrPath


class Doctor(Command[list[Diagnosis]], frozen=True):
    """Try each link from the server to the devices."""

    spec = Spec("doctor", "POST /doctor")

    def run(self, context: Context) -> list[Diagnosis]:
        return doctor.examine(context.store, partial(_probe, context))


def _probe(context: Context) -> bool | None:
    """The service asks only when it is idle."""
    store = context.store
    if store.database.read_only or store.runs.unfinished() or store.waiting_requests():
        return None
    return context.ask_devices(Probe()).passes


class Backup(Command[None], frozen=True):
    spec = Spec("backup")

    file: Path

    def run(self, context: Context) -> None:
        backups.write(context.store, self.file)


class MoveBroker(Command[MoveReport], frozen=True):
    """Move the fleet to another broker."""

    spec = Spec("move_broker", "POST /broker/move", logs=())

    broker: Word
    broker_ca: Upload | Literal["system"] | None = None  # never a path, which is the server's
    broker_user: Word = ""
    broker_password: Word = ""
    logins: dict[Word, tuple[Word, Word]] | None = None
    allow_plain_tcp: bool = False

    def run(self, context: Context) -> MoveReport:
        with ExitStack() as files:
            ca = self.broker_ca
            choice = BrokerChoice.of(
                self.broker,
                ca=files.enter_context(ca.as_file()) if isinstance(ca, Upload) else ca,
                user=self.broker_user,
                password=self.broker_password,
                allow_plain_tcp=self.allow_plain_tcp,
            )
        return _change_move(context.store, lambda s: moving.begin(s, choice, self.logins or {}))


def authority_at(path: StrPath | None) -> Upload | Literal["system"] | None:
    if path is None:
        return None
    return "system" if path == SYSTEM else Local.of(path)


class FinishMove(Command[MoveReport], frozen=True):
    """Give up on the devices that have not moved, which the answer names."""

    spec = Spec("finish_move", "POST /broker/finish", logs=())

    def run(self, context: Context) -> MoveReport:
        store = context.store
        with store.database.transaction():
            last = reports.move(store)
            moving.finish(store)
        broker_files.refresh(store)
        return replace(last, old=None)


class CancelMove(Command[MoveReport], frozen=True):
    """Go back to the old broker."""

    spec = Spec("cancel_move", "POST /broker/cancel", logs=())

    def run(self, context: Context) -> MoveReport:
        return _change_move(context.store, moving.cancel)


class RotateKey(Command[KeyReport], frozen=True):
    """Hand over to a new signing key."""

    spec = Spec("rotate_key", "POST /key/rotate", logs=())

    def run(self, context: Context) -> KeyReport:
        enrolment.rotate_key(context.store, secrets.token_bytes)
        return reports.key(context.store)


def _change_move(store: Store, change: Callable[[Store], None]) -> MoveReport:
    with store.database.transaction():
        change(store)
        credentials.renew(store)  # or the service might find them without certificates
        report = reports.move(store)
    broker_files.refresh(store)
    return report
