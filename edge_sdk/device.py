"""The SDK's front door."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from edge_sdk.agent import joining
from edge_sdk.agent.budget import Budget
from edge_sdk.agent.doctor import await_contact, await_echo, examine
from edge_sdk.agent.loop import Agent
from edge_sdk.common.background import Background
from edge_sdk.common.diagnosis import Diagnosis
from edge_sdk.common.learning.inference import detects_nothing
from edge_sdk.common.readers.admission import Added
from edge_sdk.common.readers.labels import class_index
from edge_sdk.common.readers.lines import refuse
from edge_sdk.common.readers.sources import Source, dated, read
from edge_sdk.common.readers.tables.table import fold
from edge_sdk.common.storage.files import FolderBusy, StrPath, exclusive, is_locked, read_bounded
from edge_sdk.common.storage.layout import receipt_path
from edge_sdk.detection.answers import Detection
from edge_sdk.detection.detector import Detector, Keep, Wanted
from edge_sdk.detection.findings import Finding
from edge_sdk.detection.following import Follower
from edge_sdk.detection.remembering import flush_all
from edge_sdk.detection.watching import Watch
from edge_sdk.store import adding, erasing, limiting, sample, sensor_logs, withdrawing, witness
from edge_sdk.store.folder import DeviceStore, Limits, Pending
from edge_sdk.store.silences import Silence, with_counts
from protocol.crypto.keys import Identity
from protocol.errors import InvalidInput, RescindError, StorageFault, Unavailable, Unmet, WrongState
from protocol.model.manifest import Model
from protocol.origins import Calendar
from protocol.receipts.selector import Found, Moment, Selector, checked_reference
from protocol.settings import UNFAMILIAR, new_silence
from protocol.transport.broker import Access
from protocol.transport.mqtt import MqttLink, Unreachable
from protocol.wire.ticket import Ticket
from protocol.wire.topics import COORDINATOR

T = TypeVar("T")
OnProblem = Callable[[RescindError], None]

_TICK = 0.2

log = logging.getLogger("rescind.device")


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
    set_aside: dict[str, int] = {}  # rows of classes that the model lacks, as after a restore
    detects_nothing: bool = False  # the fleet's model has learned no attack
    sampled: int = 0  # distinct rows in the rolling sample
    local: int = 0  # rows that teach only this site
    warnings: list[str] = []
    witnessed: str | None = None  # the latest release, if it has passed this device's checks
    alarms: list[str] = []  # the latest checks that a release has failed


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
        self._detector = Detector(self._folder, lambda: self._store, self._model)

    @classmethod
    def join(cls, ticket: StrPath, folder: StrPath, *, timeout: float = 30.0) -> "Device":
        """Spend a ticket to create a device folder. The coordinator must be serving.

        If the process is killed, joining again with the same ticket and folder finishes the job.
        """
        parsed = Ticket.from_bytes(read_bounded(ticket, 2**20))
        joining.require_room(parsed, Path(folder))
        with closing(_connect_with(parsed)) as link:
            joining.join(parsed, Path(folder), link, Identity.generate(), timeout)
        return cls(folder)

    def add(
        self,
        source: Source,
        *,
        label: str | None = None,
        alerts: Sequence[StrPath] = (),
        on_bad_row: OnProblem | None = None,
        again: bool = False,
        time_zone: str | None = None,
        dates: str | None = None,
        relabel: bool = False,
    ) -> Added:
        """Store labelled flows from a file or from mappings: all of them, or none.

        `label` is the class of them all. With Suricata's `alerts`, a flow that raised one has
        `label` or else the alert's category, and those of hosts that raised none are benign. A bad
        row raises, unless `on_bad_row` takes it. Flows that were withdrawn are left out and
        counted; `again` stores those whose receipt is in. Times without a zone are in `time_zone`,
        or else in this machine's. `dates` like 04/03/2026 are "day-first" or "month-first". Flows
        that are held under another class raise, unless `relabel` is set.
        """
        calendar = Calendar.of(time_zone, dates)
        store, on_problem = self._store, on_bad_row or refuse
        return adding.add(
            store, self._model, source, label, alerts, on_problem, again, calendar, relabel
        )

    def label(
        self, ids: Sequence[str], label: str, *, again: bool = False, share: bool = False
    ) -> int:
        """Store flows under this class, by their ids or their findings'. Returns how many.

        Under a benign class they raise no more alerts on this device, also in a running `follow`.
        If the fleet calls them attacks, they teach it otherwise only with `share`. A flow that was
        withdrawn raises, unless its receipt is in and `again` is set.
        """
        flush_all()
        return adding.correct(self._store, self._model, ids, label, again, share)

    def silence(
        self,
        address: str,
        *,
        port: int | None = None,
        label: str | None = None,
        until: Moment | None = None,
    ) -> Silence:
        """Report no flows to or from an address or a range, or only those to `port` or of `label`.

        They are counted, and teach no model.
        """
        if label is not None and fold(label) != UNFAMILIAR:
            classes = self._model().classes
            label = classes.names[class_index(classes, label)]
        elif label is not None:
            label = UNFAMILIAR
        added = self._store.silences.add(new_silence(address, port, label, until))
        self._detector.reload()
        return added

    def silences(self) -> list[Silence]:
        flush_all()
        return with_counts(self._folder, self._store.silences.values())

    def unsilence(self, silence: str) -> None:
        """By its id."""
        self._store.silences.remove(silence)
        self._detector.reload()

    def score(
        self,
        flows: Mapping[str, object] | Iterable[Mapping[str, object]],
        *,
        unfamiliar: bool = False,
        remember: bool = True,
    ) -> list[Detection]:
        """A detection for each flow: a mapping from column name to value, or a sensor's record.

        One that cannot be read raises. The latest are kept for `label`; `remember=False` spares a
        memory card those writes. `unfamiliar` is as for `detect`.
        """
        wanted = Wanted("all" if remember else None, unfamiliar=unfamiliar)
        return self._detector.score(flows, wanted)

    def detect(
        self,
        file: StrPath,
        *,
        keep_benign: bool = False,
        explain: bool = False,
        group: float | None = None,
        unfamiliar: bool = False,
        only_alerts: bool = False,
        on_bad_row: OnProblem | None = None,
    ) -> Iterator[Detection]:
        """A detection for each row of a file. A bad row raises, unless `on_bad_row` takes it.

        The latest alerts are kept for `label`, and with `keep_benign` the other flows too. With
        `explain`, those name the features that decided them. With `group`, the alerts of one
        class, source, destination and port within so many seconds come as one, with a `count`.
        With `unfamiliar`, a forest also reports flows unlike this site's benign rows.
        `only_alerts` leaves the other flows out, which is quicker.
        """
        keep: Keep = "all" if keep_benign else "alerts"
        wanted = Wanted(keep, explain, group, unfamiliar, only_alerts=only_alerts)
        return self._detector.detect(file, on_bad_row or refuse, wanted)

    def follow(
        self,
        file: StrPath,
        stop: threading.Event,
        *,
        keep_benign: bool = False,
        explain: bool = False,
        group: float | None = None,
        unfamiliar: bool = False,
        only_alerts: bool = False,
        on_bad_row: OnProblem | None = None,
    ) -> Iterator[Detection]:
        """Like `detect`, on a growing log or on standard input ("-"), until `stop` is set.

        It goes on where the last call on that log stopped, and always uses the newest model.
        """
        keep: Keep = "all" if keep_benign else "alerts"
        wanted = Wanted(keep, explain, group, unfamiliar, only_alerts=only_alerts)
        return self._detector.follow(file, stop, on_bad_row or refuse, wanted)

    def find(self, file: StrPath, *, on_bad_row: OnProblem | None = None) -> Iterator[Finding]:
        """A file's alerts and unfamiliar flows, as one finding for each host and behaviour."""
        schema = self._detector.in_service().model.encoder.schema
        batches = read(file, schema, on_bad_row or refuse)
        return Watch(self._detector, None, learn=False).read(batches)

    def watch(
        self,
        file: StrPath,
        stop: threading.Event,
        *,
        learn: bool = False,
        on_bad_row: OnProblem | None = None,
    ) -> Iterator[Finding]:
        """Like `find`, on a log as `follow` reads it. A finding comes again as it grows.

        With `learn`, the device keeps a rolling sample of the log's ordinary flows as benign rows.
        """
        follower = Follower(file, self._folder, self._detector.journal, purpose="/findings")
        return Watch(self._detector, follower, learn=learn).follow(stop, on_bad_row or refuse)

    @property
    def flows_read(self) -> int:
        """By all detection through this object."""
        return self._detector.flows

    def withdraw(
        self,
        rows: Source | None = None,
        *,
        addresses: Sequence[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        keep_out: bool = False,
        reference: str = "",
        timeout: float | None = None,
        on_count: Callable[[int], object] | None = None,
        time_zone: str | None = None,
        dates: str | None = None,
    ) -> Path:
        """Ask to be forgotten, wholly or for some flows, and wait for the receipt.

        A row stands for every stored flow with its features, but not for one that is known to have
        other addresses or another time. Or name flows by `addresses` and a period, as for
        `Coordinator.erase`. `on_count` first gets the number of flows that would be wiped; if it
        raises, nothing is withdrawn. The request outlives a timeout or a crash, and calling again
        resumes the wait. `time_zone` and `dates` are as for `add`.
        """
        store, reference = self._store, checked_reference(reference)
        calendar = Calendar.of(time_zone, dates)
        if addresses or keep_out or (since, until) != (None, None):
            if rows is not None:
                raise InvalidInput("name flows either by their rows, or by addresses and a period")
            select = partial(
                Selector.of,
                addresses=addresses,
                since=since,
                until=until,
                keep_out=keep_out,
                calendar=calendar,
            )
            name = withdrawing.withdraw_selected(store, select, on_count, reference)
        elif rows is None:
            name = withdrawing.withdraw_device(store, on_count, reference)
        else:
            batches = dated(read(rows, self._model().encoder.schema), calendar)
            name = withdrawing.withdraw_rows(store, batches, on_count, reference)
        with self._any_agent():
            return self._await_receipt(name, timeout)

    def search(
        self,
        addresses: Sequence[str] = (),
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        time_zone: str | None = None,
    ) -> Found:
        """How many flows `withdraw` would find by these, and how many it could not search."""
        clock = self._store.clock()
        selector = Selector.of(bytes(16), addresses, since, until, calendar=Calendar.of(time_zone))
        return erasing.search(self._store, replace(selector, asked=clock.moment), clock)

    def purge(self, log: StrPath) -> int:
        """Rewrite a rotated EVE log without the erased flows. Returns how many events went."""
        return sensor_logs.purge(Path(log), self._store.tombstones())

    def status(self) -> DeviceStatus:
        store, model, known = self._store, self._store.model(), witness.memory(self._store)
        names = model.classes.names if model else []
        counts = store.rows.counts(len(names), training_only=False)
        return DeviceStatus(
            name=store.profile.name,
            fleet=store.profile.fleet.id,
            broker=store.fleet.broker,
            running=is_locked(store.folder),
            removed=store.state.removed,
            model=str(model.version) if model else None,
            rows={name: count for name, count in zip(names, counts, strict=True) if count},
            withdrawals=store.all_withdrawals(),
            receipts=sorted(map(str, (store.folder / "receipts").glob("*.json"))),
            limits=store.limits,
            bytes_today=Budget(store).today,
            set_aside=store.rows.set_aside(),
            detects_nothing=bool(model and detects_nothing(model)),
            sampled=sample.size(store),
            local=store.rows.local(),
            warnings=list(filter(None, [adding.fullness(store), *witness.remarks(known)])),
            witnessed=str(known.release.version) if known.release and known.cosignature else None,
            alarms=known.alarms,
        )

    def limit(
        self,
        *,
        threads: int | None = None,
        rows: int | None = None,
        bytes_per_day: int | None = None,
        keep_days: int | None = None,
        origins: bool | None = None,
        share_alerts: bool | None = None,
        keep_alive: int | None = None,
        orders: bool | None = None,
    ) -> Limits:
        """Change the limits that are given, also for a running agent. Returns them all.

        With `keep_days`, the agent withdraws flows as they age. Without `origins`, the device
        deletes its flows' addresses and times and keeps no more, so that no erasure can find them.
        With `share_alerts`, the coordinator gets hourly counts of alerts by class, and no flow.
        `keep_alive` is the seconds between signs of life. Without `orders`, the device refuses the
        limits, silences and labels that the fleet's operator sends.
        """
        return limiting.change(
            self._store,
            {"origins": origins, "share_alerts": share_alerts, "orders": orders},
            keep_alive=keep_alive,
            threads=threads,
            rows=rows,
            bytes_per_day=bytes_per_day,
            keep_days=keep_days,
        )

    def doctor(self, *, timeout: float = 10.0) -> list[Diagnosis]:
        """Try each link from here to the coordinator. That moves about 200 kB."""
        store, is_running, contact, has_echoed = self._store, is_locked(self._folder), None, False
        if not store.database.read_only:
            with self._any_agent(is_probe=True):
                contact = await_contact(store, timeout)
                has_echoed = bool(contact) and await_echo(store, timeout)
        return examine(store, contact, has_echoed=has_echoed, is_running=is_running)

    def start(self) -> None:
        """Run the agent in the background. It keeps trying while the broker is out of reach."""
        self._start(is_probe=False)

    def _start(self, *, is_probe: bool) -> None:
        store = self._store
        with ExitStack() as stack:
            stack.enter_context(
                exclusive(store.folder, f"an agent already runs in {store.folder}; stop it first")
            )
            store.database.check()
            fleet, name = store.fleet, store.profile.name

            def connect(broker: str, access: Callable[[], Access], *, patient: bool) -> MqttLink:
                return MqttLink(
                    broker,
                    f"{fleet.id}-{name}",
                    fleet.topics.inbox(name),
                    access,
                    patient=patient,
                    will=fleet.topics.route(name, COORDINATOR),
                    keep_alive=lambda: store.limits.keep_alive,
                )

            link = stack.enter_context(closing(connect(fleet.broker, store.access, patient=True)))
            agent = Agent(store, link, connect=connect)
            agent.is_probe = is_probe
            stack.callback(lambda: agent.channel.link.close())
            agent.on_model = lambda model: _call_back(self._on_model, str(model.version))
            agent.on_receipt = lambda path: _call_back(self._on_receipt, path)

            def loop(stop: threading.Event) -> None:
                while not stop.is_set():
                    agent.step(_TICK)
                    if agent.acknowledged and isinstance(link := agent.channel.link, MqttLink):
                        link.follow_keep_alive()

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

    @contextmanager
    def _any_agent(self, *, is_probe: bool = False) -> Iterator[None]:
        """One runs during the block, in this process or another."""
        with ExitStack() as stack:
            if self._agent is None:
                with suppress(FolderBusy):
                    self._start(is_probe=is_probe)
                    stack.callback(self.stop)
            yield

    def _model(self) -> Model:
        if model := self._store.model():
            return model
        if self._store.state.removed:
            raise WrongState("this device was removed from its fleet; join with a new ticket")
        raise WrongState("this device has no model yet; let `rescind-edge run` fetch it")

    def _await_receipt(self, withdrawal: str, timeout: float | None) -> Path:
        started = time.monotonic()
        while (pending := self._store.withdrawals[withdrawal]).state != "deployed":
            if pending.state == "failed":
                raise Unmet(
                    f"request {pending.request} is unmet: {pending.note}; the rows stay out of "
                    f"training, and the operator can run `rescind retry {pending.request}`"
                )
            if timeout is not None and time.monotonic() - started > timeout:
                raise Unavailable(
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
        raise WrongState(
            f"the broker at {fleet.broker} does not take this ticket: {error.outage.detail}; "
            f"it may have expired or been replaced, so ask for a new one (`rescind enroll {name}`)"
        ) from error


def _call_back(callback: Callable[[T], object] | None, news: T) -> None:
    try:
        if callback:
            callback(news)
    except Exception:  # the host program's fault must not take the agent down
        log.exception("a callback failed")
