"""A device's folder: identity, rows, withdrawals, the model in service and receipts."""

import dataclasses
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.common.storage.database import Database, Records
from edge_sdk.common.storage.files import read_bounded, write_atomically
from edge_sdk.common.storage.layout import KEY_FILE, MODEL_FILE, receipt_path
from edge_sdk.common.storage.tombstones import Tombstone, Tombstones
from edge_sdk.store import rows
from edge_sdk.store.journal import NotedFlow, NoteTest, as_flows, forget_flows
from edge_sdk.store.silences import Silences
from protocol.arrays import Mask
from protocol.crypto.certificates import serial_of
from protocol.crypto.keys import Identity, from_pem, sha256, to_pem
from protocol.errors import NotFound, Rejected
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Model
from protocol.origins import EARLIEST, EPOCH, Clock
from protocol.receipts.selector import Found, Selector
from protocol.receipts.withdrawal import Withdrawal
from protocol.transport.broker import Access
from protocol.transport.link import KEEP_ALIVE
from protocol.wire.channel import MAX_MESSAGE
from protocol.wire.messages import MOST_MARKS
from protocol.wire.ticket import Fleet

FORMAT = 4
HOUR = 3600
DATABASE, SITE_MODEL_FILE = "device.db", "site-model"

_ERASURES = "CREATE TABLE erasures (key PRIMARY KEY, record BLOB)"
_SCHEMA = f"""
CREATE TABLE meta (key PRIMARY KEY, record BLOB);
CREATE TABLE withdrawals (key PRIMARY KEY, record BLOB);
{_ERASURES};
{rows.SCHEMA};
{";".join(rows.FROM_FORMAT_3)}
"""
_MIGRATIONS = {
    1: rows.FROM_FORMAT_1,
    2: (*rows.FROM_FORMAT_2, _ERASURES),
    3: (*rows.FROM_FORMAT_3, "DELETE FROM meta WHERE key = 'reported'"),
}


class Profile(Struct, frozen=True):
    name: str
    fleet: Fleet
    secret: bytes
    ticket: str = ""  # a digest of the one that it joined with


class State(Struct):
    revision: int = 0  # grows with every change that the coordinator should hear of
    removed: bool = False
    receipt_serial: int = 0
    mark: bytes = b""  # new whenever its rows grow
    taught: list[bytes] = []  # the latest earlier marks under which it taught the model

    echo: int = 0  # the number of the latest that `doctor` has asked for

    def renew_mark(self) -> None:
        self.mark = secrets.token_bytes(8)


class Limits(Struct, frozen=True):
    threads: int = 1  # of a training step, and of detection
    rows: int = 2_000_000  # distinct ones in the store
    bytes_per_day: int = 0  # past which it sits training out; 0 is no limit
    keep_days: int = 0  # after which flows are withdrawn; 0 is no limit
    origins: bool = True  # whether it keeps each flow's addresses and time
    share_alerts: bool = False  # whether the coordinator gets hourly counts of alerts by class
    keep_alive: int = KEEP_ALIVE  # seconds between signs of life to the broker
    orders: bool = True  # whether the fleet's operator may set limits, silences and labels


class Contact(Struct, frozen=True):
    """The coordinator's last answer, for `doctor` in another process to read."""

    revision: int  # that it acknowledged
    minutes_ahead: int  # of its clock
    release: str
    hour: int = 0  # since 1970, by its clock


class Pending(Struct):
    """A withdrawal, and what the coordinator last said of it."""

    withdrawal: Withdrawal
    request: int = 0
    state: str = "sent"
    note: str = ""
    place: int = 0  # among the device's withdrawals, from 1; format 1 kept none
    opening: str = ""  # with which `verify` can check the receipt's addresses


class Erasure(Struct):
    """Flows that were deleted by their addresses or times, and must stay out."""

    selector: Selector
    found: Found
    latest: int  # the time of the last of them
    withdrawal: str  # if the device itself asked; else the coordinator ordered it
    is_scrubbed: bool = False


def model_without_database(folder: Path) -> Model:
    key = from_pem(read_bounded(folder / KEY_FILE, 2**16))
    return Model.from_bytes(read_bounded(folder / MODEL_FILE, MAX_MESSAGE), key)


class DeviceStore:
    def __init__(self, folder: Path, new: Profile | None = None) -> None:
        if not new and not (folder / DATABASE).is_file():
            raise NotFound(
                f"{folder} is not a device folder; run `rescind-edge join TICKET` or give --dir"
            )
        self.folder, self._model_file = folder, folder / MODEL_FILE
        self.database = Database(folder / DATABASE, FORMAT, _SCHEMA if new else None, _MIGRATIONS)
        self.database.execute("PRAGMA cache_size = 32")  # pages; rows are read once, in order
        self._profiles = Records(self.database, "meta", Profile)
        self._states = Records(self.database, "meta", State)
        if new:
            self._profiles["profile"], self._states["state"] = new, State()
            (folder / "receipts").mkdir()
            write_atomically(folder / KEY_FILE, to_pem(new.fleet.coordinator.signing))
        try:
            self.profile, _ = self._profiles["profile"], self.state
        except KeyError as error:
            self.database.close()
            raise self.database.damaged(f"it has no {error}") from error
        self.identity = Identity(self.profile.secret)
        self.key = self.profile.fleet.coordinator.signing
        self.rows = rows.Rows(self.database, self.profile.secret, self._class_names)
        self.withdrawals = Records(self.database, "withdrawals", Pending)
        self.erasures = Records(self.database, "erasures", Erasure)
        self.accesses = Records(self.database, "meta", Access)
        self.contacts = Records(self.database, "meta", Contact)
        self.chosen_limits = Records(self.database, "meta", Limits)
        self.orderable = Records(self.database, "meta", dict[str, int])
        self.echoes = Records(self.database, "meta", int)
        self.silences = Silences(self.database)
        self._loaded: tuple[tuple[int, int], Model] | None = None
        self._screening: tuple[tuple[int, float], Tombstones] | None = None

    @property
    def fleet(self) -> Fleet:
        """With the broker and the keys that the agent, perhaps in another process, has followed."""
        return self._profiles["profile"].fleet

    @fleet.setter
    def fleet(self, fleet: Fleet) -> None:
        self._profiles["profile"] = replace(self.profile, fleet=fleet)

    @property
    def state(self) -> State:
        return self._states["state"]

    @property
    def has_left(self) -> bool:
        """Or has asked to."""
        scopes = (pending.withdrawal.scope for pending in self.withdrawals.values())
        return self.state.removed or "device" in scopes

    @property
    def own_limits(self) -> Limits:
        return self.chosen_limits.get("limits") or Limits()

    @property
    def ordered_limits(self) -> dict[str, int]:
        return self.orderable.get("ordered limits") or {}

    @property
    def limits(self) -> Limits:
        """An order can tighten the owner's limits on age and on bytes, but not loosen them."""
        own, ordered = self.own_limits, self.ordered_limits
        for name in ordered.keys() & {"keep_days", "bytes_per_day"}:
            ordered[name] = min(filter(None, (ordered[name], getattr(own, name))), default=0)
        return replace(own, **ordered) if ordered else own

    def access(self) -> Access:
        return self.accesses.get("access") or Access()

    def take_certificate(self, certificate: str) -> None:
        """From the coordinator, for this device's own key."""
        serial_of(certificate)
        self.accesses["access"] = replace(self.access(), certificate=certificate)

    def keep_receipt(self, request: int, receipt: bytes) -> Path:
        """A coordinator that was restored without its receipts may use a number again."""
        path = receipt_path(self.folder, request)
        if path.exists() and (earlier := path.read_bytes()) != receipt:
            path.rename(path.with_stem(f"{path.stem}-{sha256(earlier).hex()[:8]}"))
        write_atomically(path, receipt)
        return path

    @contextmanager
    def change(self) -> Iterator[State]:
        """A transaction that the coordinator will be told about."""
        with self._states.edit("state") as state:
            yield state
            state.revision += 1

    def all_withdrawals(self) -> list[Pending]:
        """In the order in which they were made, or for format 1 as far as that can be told."""
        return sorted(
            self.withdrawals.as_written(),
            key=lambda p: (p.place, p.withdrawal.scope == "device", not p.request, p.request),
        )

    def open_withdrawals(self) -> list[Pending]:
        return [pending for pending in self.all_withdrawals() if pending.state != "deployed"]

    def tombstones(self, *, again: bool = False) -> Tombstones:
        """`again` lifts those of its own withdrawals that have their receipts."""
        lifted = {p.withdrawal.id for p in self.withdrawals.values() if p.state == "deployed"}
        erasures = (e for e in self.erasures.values() if not (again and e.withdrawal in lifted))
        aged = [Tombstone(too_old)] if (too_old := self.too_old()) else []
        return Tombstones(
            [*(Tombstone(each.selector, each.latest) for each in erasures), *aged], self.clock()
        )

    def screen(self, flows: Flows) -> tuple[Mask, Flows]:
        """Those that detection may remember, with their origins unless the device keeps none."""
        stamp = self.state.revision, time.time() // HOUR
        if self._screening is None or self._screening[0] != stamp:
            self._screening = stamp, self.tombstones()
        flows = flows[kept := ~self._screening[1].refused(flows)]
        return kept, flows if self.limits.origins else dataclasses.replace(flows, origins=None)

    def barred_notes(self, classes: Classes | None = None) -> NoteTest:
        """A test for those that hold something erased, withdrawn, forgotten or too old."""
        classes = classes or (model.classes if (model := self.model()) else None)
        forgotten = {classes.names[index] for index in classes.masked} if classes else set()
        tombstones, too_old, has_left = self.tombstones(), self.too_old(), self.has_left
        oldest = too_old.until.timestamp() if too_old and too_old.until else -math.inf
        any_withdrawn = self.rows.any_withdrawn()

        def is_withdrawn(noted: list[NotedFlow]) -> bool:
            digests, origins = self.rows.digests(as_flows(noted)), (flow.origin for flow in noted)
            return any(map(self.rows.withdrawal_of, digests, origins))

        return lambda note: bool(
            has_left
            or note.written < oldest
            or forgotten.intersection(note.labels)
            or (tombstones and any(tombstones.refuse(*origin) for origin in note.origins))
            or (any_withdrawn and note.flows and is_withdrawn(note.flows))
        )

    def clock(self) -> Clock:
        return Clock.here(at_least=self._coordinators_time())

    def too_old(self) -> Selector | None:
        """By the earlier of two clocks, so that one which has jumped ahead wipes nothing."""
        clocks = [t for t in (time.time(), self._coordinators_time()) if t * 10**6 >= EARLIEST]
        if not (clocks and (days := self.limits.keep_days)):
            return None
        now = datetime.fromtimestamp(int(min(clocks)), timezone.utc)
        oldest = max(now - timedelta(days=days), EPOCH)
        return Selector(secrets.token_bytes(16), now, until=oldest)

    def teach(self) -> bytes:
        """The mark of its rows, which its hellos name from now on."""
        if (state := self.state).mark not in (b"", *state.taught):
            with self._states.edit("state") as state:
                state.taught = [*state.taught, state.mark][1 - MOST_MARKS :]
        return state.mark

    def keep_marks(self, taught: list[bytes]) -> None:
        with self._states.edit("state") as state:
            state.taught = taught

    def model(self) -> Model | None:
        """The model in service, also when another process has just replaced it."""
        path = self._model_file
        try:
            status, loaded = path.stat(), self._loaded
            stamp = status.st_ino, status.st_mtime_ns
            if loaded is None or loaded[0] != stamp:
                loaded = self._loaded = stamp, Model.from_bytes(path.read_bytes(), self.key)
        except (FileNotFoundError, Rejected):
            # A damaged file counts as none, so the coordinator sends the model again.
            self._loaded = None
            return None
        return loaded[1]

    def install(self, model: Model) -> None:
        """Wipe first: holding the model is how the device confirms that it did."""
        classes, earlier = model.classes, self.model()
        # A coordinator that was restored may lack a class, or have given its index to another.
        names = earlier.classes.names if earlier else classes.names
        self.rows.names.register(names)
        self.rows.names.register(classes.names)
        if self.rows.any_corrected_to_forgotten(classes):
            with self.change() as state:  # they may have taught another class, and cannot be found
                state.taught = []
                state.renew_mark()
        self.rows.delete_forgotten(classes)
        if forgets := earlier is None or earlier.classes.masked != classes.masked:
            forget_flows(self.folder, self.barred_notes(classes))
        self.database.scrub(rebuild=forgets)
        while not self._put_in_service(model):
            self.database.scrub()
        self.forget_site_model()
        self._loaded = None

    def wipe_withdrawn(self, withdrawal: str) -> None:
        self.rows.delete_withdrawn(withdrawal)
        self.scrub()

    def scrub(self, *, rebuild: bool = True) -> None:
        """Leave no copy of deleted flows, nor anything that detection has made of them."""
        is_barred, keeps_origins = self.barred_notes(), self.limits.origins
        forget_flows(
            self.folder, lambda note: is_barred(note) or bool(note.origins and not keeps_origins)
        )
        self.forget_site_model()
        self.database.scrub(rebuild=rebuild)

    def forget_site_model(self) -> None:
        """It holds traces of the rows and of the model that it was fitted to."""
        for file in self.folder.glob(f"*{SITE_MODEL_FILE}*"):  # also one that was half written
            file.unlink(missing_ok=True)

    def wipe(self) -> None:
        with self.database.deleting(), self.change() as state:
            state.removed = True
            self.rows.delete_all()
            self.silences.delete_all()
        self.scrub()
        with self.change():
            (self.folder / MODEL_FILE).unlink(missing_ok=True)

    def _put_in_service(self, model: Model) -> bool:
        """Not yet, if another process has just added rows of a class that the model forgets."""
        with self.change():
            if self.rows.delete_forgotten(model.classes):
                return False
            write_atomically(self.folder / MODEL_FILE, model.to_bytes())
        return True

    def _coordinators_time(self) -> int:
        """It was no earlier than this when it last answered."""
        return contact.hour * HOUR if (contact := self.contacts.get("contact")) else 0

    def _class_names(self) -> list[str]:
        model = self.model()
        return model.classes.names if model else []
