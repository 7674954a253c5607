"""The coordinator's front door. Only work on a network loads torch."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from coordinator import reports, site_reports
from coordinator.access import bans
from coordinator.data.dataset import Files, load_dataset, without_rows
from coordinator.extras import require_extra
from coordinator.fleet import enrolment, moving, rotation
from coordinator.fleet.pki import broker_files, credentials
from coordinator.fleet.pki.broker_choice import BrokerChoice
from coordinator.incidents import blame as blaming
from coordinator.incidents import trials
from coordinator.incidents.sample import read_sample
from coordinator.models import family_of
from coordinator.requests import erasure, own_rows, pipeline
from coordinator.requests.intake import Intake
from coordinator.requests.receipts import export
from coordinator.service import amendments, backups, doctor, publishing
from coordinator.service.schedule import set_period
from coordinator.service.startup import Settings
from coordinator.service.waiting import Report, Waiter
from coordinator.store.errands import Calibration, Count, Evaluation
from coordinator.store.folder import Store
from coordinator.store.records import Request, Run
from coordinator.training import release
from coordinator.unlearning.custom import Unlearn
from coordinator.unlearning.registry import configured
from edge_sdk.common.findings import Finding
from edge_sdk.common.readers.admission import Added
from edge_sdk.common.readers.lines import refuse
from edge_sdk.common.readers.sources import Source
from edge_sdk.common.storage.files import StrPath, require_empty, write_atomically
from protocol.errors import InvalidInput, RescindError, Unmet, WrongState
from protocol.origins import Calendar
from protocol.receipts.selector import (
    Found,
    Moment,
    Selector,
    checked_reference,
    parse_day,
    reference_warnings,
)

MOST_ROUNDS = 10_000


class Coordinator:
    """A fleet's folder. Any number of processes may open it, and one of them serves.

    `train`, `forget` and `retry` queue work for the one that serves and, with `wait`, follow it
    to its end. As a context manager, the coordinator serves in the background. `methods`
    are your own ways to remove devices, by the names that `forget` then takes.
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        compute: str = "auto",
        withdrawal_method: str = "auto",
        arfu_profile: str = "calibrated",
        feddam_profile: str = "calibrated",
        feddam_aggregation: str = "fedavg",
        metrics_port: int | None = None,
        methods: Mapping[str, Unlearn] | None = None,
    ) -> None:
        self._store = Store(Path(folder))
        amendments.mend_model_file(self._store)
        self._intake = Intake(self._store, secrets.token_bytes, methods=configured(own=methods))
        self._settings = Settings(
            compute,
            withdrawal_method,
            arfu_profile,
            feddam_profile,
            feddam_aggregation,
            metrics_port,
            dict(methods or {}),
        )
        self._waiter = Waiter(self._store)

    @classmethod
    def create(
        cls,
        folder: StrPath,
        data: Files = (),
        *,
        classes: Sequence[str] = (),
        label: str | None = None,
        benign: Sequence[str] = (),
        rare: Sequence[str] = (),
        columns: Sequence[str] = (),
        drop: Sequence[str] = (),
        alerts: Sequence[StrPath] = (),
        rename: Mapping[str, str] | None = None,
        model: str | Callable[[tuple[int, ...], int], object] | None = None,
        broker: str | None = None,
        broker_ca: StrPath | None = None,
        broker_user: str = "",
        broker_password: str = "",
        allow_plain_tcp: bool = False,
        topic_prefix: str = "rescind",
        compute: str = "auto",
    ) -> "Coordinator":
        """Found a fleet on `data`, the labelled flows that the coordinator itself may hold.

        `classes` are any others that the devices hold. With those alone, the fleet reads sensors.
        `model` is a name, or a function from a row's shape and the classes to a torch module. It
        is `forest` for tables, and `edge` for arrays.
        Without a `broker`, the fleet gets a Mosquitto configuration for this machine's name.
        """
        require_extra()
        if isinstance(classes, str):
            raise InvalidInput("give the classes as a list")
        if not (data or classes):
            raise InvalidInput("give labelled flows with --data, or the attacks in --classes")
        if not data and (label or columns or drop or alerts):
            raise InvalidInput("--label, --columns, --drop and --alerts need --data")
        chosen = _name_of(model) if model else None
        require_empty(Path(folder))
        choice = BrokerChoice.of(
            broker, ca=broker_ca, user=broker_user, password=broker_password,
            allow_plain_tcp=allow_plain_tcp,
        )  # fmt: skip
        read = partial(load_dataset, data, label=label, columns=columns, drop=drop, alerts=alerts)
        dataset = (read if data else without_rows)(
            classes=classes, benign=benign, rare=rare, rename=rename
        )
        model = chosen or ("edge" if dataset.schema.shape else "forest")
        from coordinator.service.founding import found

        found(
            Path(folder), dataset, model=model, broker=choice, topic_prefix=topic_prefix,
            compute=compute, entropy=secrets.token_bytes,
        )  # fmt: skip
        return cls(folder, compute=compute)

    @classmethod
    def restore(
        cls, backup: StrPath, folder: StrPath, *, receipts: Sequence[StrPath], compute: str = "auto"
    ) -> "Coordinator":
        """Create `folder` from a backup, and repeat the removals that were made since.

        `receipts` are files, or folders of them. A removal whose receipt is missing is undone.
        Without the `bans.signed` that lies beside them, all tokens are revoked.
        """
        require_extra()
        from coordinator.service.restoring import restore

        restore(Path(backup), Path(folder), [Path(path) for path in receipts], compute)
        return cls(folder, compute=compute)

    def backup(self, file: StrPath) -> None:
        """Copy all state, keys included, to a new file. It may be served meanwhile."""
        backups.write(self._store, Path(file))

    def enroll(
        self,
        *names: str,
        into: StrPath = ".",
        replace: bool = False,
        broker_user: str = "",
        broker_password: str = "",
    ) -> list[Path]:
        """Write `NAME.ticket` for each name: all of them, or none.

        Where the broker takes passwords, `broker_user` defaults to the device's name.
        """
        store, paths = self._store, {name: Path(into) / f"{name}.ticket" for name in names}
        with store.database.transaction():
            tickets = [
                enrolment.enroll(
                    store,
                    name,
                    replace=replace,
                    entropy=secrets.token_bytes,
                    user=broker_user,
                    password=broker_password,
                )
                for name in paths
            ]
            for ticket in tickets:
                write_atomically(paths[ticket.device], ticket.to_bytes(), mode=0o600)
        broker_files.refresh(store)
        if replace:
            bans.record(store)
        return list(paths.values())

    def revoke(self, *names: str) -> None:
        """Shut devices out, at once. What they taught the model stays until `forget`."""
        with self._store.database.transaction():
            for member in map(self._store.member, names):
                member.revoked = True
                self._store.members[member.name] = member
        self._shut_out()

    def acl(self) -> str:
        """Who may read and write which topics, in Mosquitto's syntax."""
        return broker_files.acl(self._store, self._store.venue)

    def train(
        self,
        *,
        rounds: int | None = None,
        from_scratch: bool = False,
        hold: bool = False,
        wait: bool = True,
        on_progress: Callable[[reports.RunReport], object] | None = None,
    ) -> reports.RunReport:
        """A model that is clearly worse at any site is held, which raises unless `hold` asks it."""
        store = self._store
        count = _checked_rounds(store.network, store.recipe.rounds if rounds is None else rounds)
        return self._run(lambda n: Run(n, count, from_scratch, hold=hold), wait, on_progress)

    def switch(
        self,
        model: str | Callable[[tuple[int, ...], int], object],
        *,
        rounds: int | None = None,
        hold: bool = False,
        wait: bool = True,
        on_progress: Callable[[reports.RunReport], object] | None = None,
    ) -> reports.RunReport:
        """Train another model from scratch. The present one serves until that passes the gate."""
        store, name = self._store, _name_of(model)
        family = family_of(name)
        if name == store.network:
            raise WrongState(f"the fleet has the model {name} already; see `train --from-scratch`")
        if family.needs_own_rows and not store.own_rows["seed"].labels:
            raise WrongState(f"{name} needs rows at the coordinator; `rescind data add` some first")
        count = _checked_rounds(name, family.recipe(name).rounds if rounds is None else rounds)
        return self._run(
            lambda n: Run(n, count, True, hold=hold, switch_to=name), wait, on_progress
        )

    def evaluate(self) -> site_reports.EvaluationReport:
        """Have each site judge the model in service, and the held one if there is one.

        While nobody serves, these are the last scores that they gave.
        """
        if self._waiter.is_served:
            self._waiter.answer(Evaluation())
        return site_reports.evaluation(self._store)

    def promote(self) -> reports.ModelReport:
        """Put the held model in service."""
        publishing.promote(self._store)
        return reports.model(self._store.release)

    def discard(self) -> reports.RunReport:
        """Delete the held model."""
        return reports.run(publishing.discard(self._store))

    def forget(
        self,
        *,
        devices: Sequence[str] = (),
        label: str | None = None,
        method: str = "auto",
        compromised: bool = False,
        strict: bool = False,
        reference: str = "",
        due: Moment | None = None,
        wait: bool = True,
        dry_run: bool = False,
        on_progress: Callable[[reports.RequestReport], object] | None = None,
    ) -> reports.RequestReport:
        """Remove `devices`, or the class `label`. The request is stored even if nobody serves.

        A dry run checks the request and reports it as it would be received. What was removed
        approximately can be named again with `strict` or `method="retrain"`, and is retrained.
        A `reference` goes into the receipt, and `status` warns as the `due` date nears.
        """
        if bool(devices) == (label is not None) or isinstance(devices, str):
            raise InvalidInput("name either a list of devices or one class to forget")
        if compromised and label is not None:
            raise InvalidInput("only a device can be compromised; leave that out for a class")
        intake = self._noting(reference, due)
        if label is None:
            ask = partial(intake.forget_devices, devices, compromised=compromised)
        else:
            ask = partial(intake.forget_class, label)
        return self._file(lambda: ask(method=method, strict=strict), wait, dry_run, on_progress)

    def erase(
        self,
        addresses: Sequence[str] = (),
        *,
        since: Moment | None = None,
        until: Moment | None = None,
        devices: Sequence[str] = (),
        keep_out: bool = False,
        method: str = "auto",
        strict: bool = False,
        reference: str = "",
        due: Moment | None = None,
        time_zone: str | None = None,
        wait: bool = True,
        dry_run: bool = False,
        on_progress: Callable[[reports.RequestReport], object] | None = None,
    ) -> reports.RequestReport:
        """Like `forget`, for the flows of some `addresses` or ranges, of a period, or of both.

        It covers the whole fleet and the coordinator's own rows, or else only `devices`. A time
        without a zone is in `time_zone` or else this machine's, and a date stands for its day.
        With `keep_out`, the addresses' future flows are refused too. A dry run has each site count
        what it would delete. While sites are `outstanding`, the receipt is an interim one, and the
        request goes on by itself. With `strict`, their parts leave the model at once.
        """
        if isinstance(devices, str):
            raise InvalidInput("give the devices as a list")
        select = _selecting(addresses, since, until, time_zone, keep_out=keep_out)
        ask = partial(self._noting(reference, due).erase, select, devices)
        filed = self._file(lambda: ask(method=method, strict=strict), wait, dry_run, on_progress)
        return replace(filed, warnings=filed.warnings + reference_warnings(reference, addresses))

    def close_request(
        self,
        request: int,
        *,
        devices: Sequence[str] = (),
        wait: bool = True,
        on_progress: Callable[[reports.RequestReport], object] | None = None,
    ) -> reports.RequestReport:
        """Declare the sites that an erasure awaits, or only `devices`, gone for good.

        They are revoked, all that they taught leaves the model, and the receipt says so.
        """
        with self._store.database.transaction():
            self._intake.close(request, devices)
        self._shut_out()
        return self._follow_request(request, wait, on_progress)

    def blame(self, flows: Source, *, should_be: str | None = None) -> blaming.BlameReport:
        """Rank the devices by their share of the model's wrong answers to `flows`.

        The right class is `should_be`, or a flow's label, or else the likeliest on the other side.
        """
        sample, _ = read_sample(flows, self._store.model.encoder.schema)
        return blaming.blame(self._store, sample, should_be, self._settings.compute)

    def trial(
        self,
        devices: Sequence[str] = (),
        *,
        label: str | None = None,
        addresses: Sequence[str] = (),
        since: Moment | None = None,
        until: Moment | None = None,
        time_zone: str | None = None,
        flows: Source | None = None,
        method: str = "auto",
    ) -> trials.TrialReport:
        """What `forget` or `erase` would make of the model. While nobody serves, no site judges."""
        store, methods, intake = self._store, self._intake.methods, self._intake
        erases = bool(addresses) or (since, until) != (None, None)
        if isinstance(devices, str) or bool(devices or erases) == (label is not None):
            raise InvalidInput("name a list of devices, a class or flows to try the model without")
        for member in (m for m in map(store.member, devices) if m.state != "active"):
            raise WrongState(f"{member.name} is {member.state}, so there is nothing to try")
        if erases:
            ask = partial(intake.erase, _selecting(addresses, since, until, time_zone), devices)
        elif label is None:
            ask = partial(intake.forget_devices, devices, compromised=False)
        else:
            ask = partial(intake.forget_class, label)
        sample = None if flows is None else read_sample(flows, store.model.encoder.schema)
        with pipeline.receive(
            store, partial(ask, method=method, strict=False), dry_run=True
        ) as asked:
            trial = trials.plan(store, asked)
        if self._waiter.is_served:
            trial = self._waiter.answer(trial)
        else:
            require_extra()
            from coordinator.service.loop import Service

            Service.alone(store, self._settings.compute, methods).run_errand(trial)
        return trials.report(store, trial, sample)

    def pause(self, *names: str) -> reports.ModelReport:
        """Keep devices out of training and of the gate. A forest also leaves their part out."""
        amendments.set_paused(self._store, names, paused=True)
        bans.record(self._store)
        return reports.model(self._store.release)

    def resume(self, *names: str) -> reports.ModelReport:
        amendments.set_paused(self._store, names, paused=False)
        bans.record(self._store)
        return reports.model(self._store.release)

    def add_rows(
        self,
        source: Source,
        *,
        label: str | None = None,
        alerts: Sequence[StrPath] = (),
        on_bad_row: Callable[[RescindError], None] | None = None,
        again: bool = False,
        time_zone: str | None = None,
        dates: str | None = None,
    ) -> Added:
        """Store more rows of the coordinator's own, as `Device.add` does."""
        calendar = Calendar.of(time_zone, dates)
        return own_rows.add(
            self._store, source, label, alerts, on_bad_row or refuse, again, calendar
        )

    def remove_rows(
        self,
        source: Source,
        *,
        reference: str = "",
        due: Moment | None = None,
        wait: bool = True,
        dry_run: bool = False,
        on_progress: Callable[[reports.RequestReport], object] | None = None,
    ) -> reports.RequestReport:
        """Like `forget`, for rows of the coordinator's own, which no device's removal covers."""
        intake, rows = self._noting(reference, due), own_rows.digests_in(self._store, source)
        return self._file(partial(intake.forget_own, rows), wait, dry_run, on_progress)

    def add_class(self, name: str, *, benign: bool = False) -> reports.ModelReport:
        require_extra()
        amendments.add_class(self._store, name, benign=benign)
        return reports.model(self._store.release)

    def limit_false_alarms(
        self, percent: float | None, *, from_sites: bool = False
    ) -> reports.ModelReport:
        """Fit the alert threshold of this and every later model to a budget, or to none.

        It is kept on the sites' held-back benign rows with `from_sites`, and also where the
        coordinator has too few of its own. The fleet must then be served.
        """
        store, sites = self._store, None
        if percent is not None:
            has_too_few = release.own_benign_rows(store) < release.rows_needed(percent)
            if from_sites or (has_too_few and self._waiter.is_served):
                self._waiter.require_service()
                sites = self._waiter.answer(Calibration(percent))
        amendments.set_budget(store, percent, sites)
        return reports.model(store.release)

    def schedule(self, every: timedelta | str | None) -> reports.ScheduleReport | None:
        """Train through the gate that often, such as "24h", if there are new rows. None ends it."""
        set_period(self._store, every)
        return reports.schedule(self._store)

    def move_broker(
        self,
        broker: str,
        *,
        broker_ca: StrPath | None = None,
        broker_user: str = "",
        broker_password: str = "",
        logins: Mapping[str, tuple[str, str]] | None = None,
        allow_plain_tcp: bool = False,
    ) -> reports.MoveReport:
        """Change to another broker, named as for `create`. Devices are told over the old one,
        which is served until the last has moved. `logins` has their users and passwords.
        """
        choice = BrokerChoice.of(
            broker, ca=broker_ca, user=broker_user, password=broker_password,
            allow_plain_tcp=allow_plain_tcp,
        )  # fmt: skip
        return self._change_move(lambda store: moving.begin(store, choice, logins or {}))

    def finish_move(self) -> reports.MoveReport:
        """Give up on the devices that are still at the old broker, which the report names."""
        with self._store.database.transaction():
            last = reports.move(self._store)
            moving.finish(self._store)
        broker_files.refresh(self._store)
        return replace(last, old=None)

    def cancel_move(self) -> reports.MoveReport:
        """Go back to the old broker. Devices that have left it are told to return."""
        return self._change_move(moving.cancel)

    def rotate_key(self) -> reports.KeyReport:
        """Sign with a new key from now on. The first `coordinator.pub` still verifies it all."""
        rotation.rotate(self._store, secrets.token_bytes)
        return reports.key(self._store)

    def report(self, file: StrPath) -> None:
        """Write one HTML file about the fleet, its model and every removal."""
        require_extra()
        from coordinator.web.report import render

        write_atomically(Path(file), render(self._store).encode())

    def retry(
        self,
        request: int,
        *,
        method: str = "auto",
        reference: str = "",
        wait: bool = True,
        on_progress: Callable[[reports.RequestReport], object] | None = None,
    ) -> reports.RequestReport:
        """Try a failed request again. With `method="retrain"`, one that was met approximately
        is met once more, exactly, under a new number.
        """
        return self._file(
            partial(self._noting(reference, None).retry, request, method), wait, False, on_progress
        )

    def rollback(self) -> reports.ModelReport:
        """Undo the last training run, unless a removal has followed it."""
        amendments.roll_back(self._store)
        return reports.model(self._store.release)

    def export(self, request: int, folder: StrPath, *, with_model: bool = False) -> None:
        """Write a request's latest receipt and its certificate to a folder, for the asker.

        An auditor's bundle is `with_model`: it has today's, but not what opens the addresses.
        """
        opens = not with_model and self._intake.role != "viewer"
        export(self._store, request, Path(folder), with_model=with_model, with_opening=opens)

    def doctor(self) -> list[Finding]:
        """Try each link from here to the devices."""
        return doctor.examine(self._store)

    def status(self) -> reports.FleetReport:
        return reports.fleet(self._store)

    def devices(self) -> list[reports.DeviceReport]:
        return reports.devices(self._store)

    def requests(self) -> list[reports.RequestReport]:
        return [reports.request(self._store, record) for record in self._store.requests.values()]

    def classes(self) -> list[reports.ClassReport]:
        return reports.classes(self._store)

    def alerts(self) -> list[reports.AlertReport]:
        """The last two days' counts by hour and class, of the devices that share them."""
        return reports.alerts(self._store)

    def models(self) -> list[reports.ModelReport]:
        return [reports.model(release) for release in self._store.releases.values()]

    def start(self) -> None:
        """Serve in the background."""
        require_extra()
        from coordinator.service.startup import serve

        self._waiter.service = serve(self._store.folder, self._settings)

    def wait(self) -> None:
        """Block until the service is stopped, and raise if it failed."""
        if service := self._waiter.service:
            service.wait()

    def stop(self) -> None:
        service, self._waiter.service = self._waiter.service, None
        if service:
            service.stop()

    def __enter__(self) -> "Coordinator":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _act_as(self, role: str) -> None:
        """For the HTTP API: receipts of the requests that are filed here name this role."""
        self._intake = dataclasses.replace(self._intake, role=role)

    def _run(
        self,
        run: Callable[[int], Run],
        wait: bool,
        on_progress: Callable[[reports.RunReport], object] | None,
    ) -> reports.RunReport:
        store = self._store
        if wait:
            self._waiter.require_service()
        with store.database.transaction():
            number = store.runs.next_number()
            store.runs[number] = asked = run(number)
        ended = self._follow(lambda: reports.run(store.runs[number]), wait, on_progress)
        if ended.state == "held" and not asked.hold:
            raise Unmet(
                f"training run {number} is held, and the model stays. {ended.note} See `rescind "
                "evaluate`, then `rescind promote` or `rescind discard`"
            )
        if ended.state in ("rejected", "failed", "discarded"):
            raise Unmet(f"training run {number} {ended.state}, and the model stays: {ended.note}")
        return ended

    def _change_move(self, change: Callable[[Store], None]) -> reports.MoveReport:
        with self._store.database.transaction():
            change(self._store)
            credentials.renew(self._store)  # or the service might find them without certificates
            report = reports.move(self._store)
        broker_files.refresh(self._store)
        return report

    def _shut_out(self) -> None:
        broker_files.refresh(self._store)
        bans.record(self._store)

    def _noting(self, reference: str, due: Moment | None) -> Intake:
        day = None if due is None else parse_day(due)
        return dataclasses.replace(self._intake, reference=checked_reference(reference), due=day)

    def _searches(self, request: Request) -> list[reports.SearchReport]:
        """While nobody serves, no device can be asked."""
        store, asked, found = self._store, request.asked, {}
        members = erasure.covered(store, asked.subjects)
        if request.order and self._waiter.is_served:
            names = [m.name for m in members if not m.revoked]
            found = self._waiter.answer(Count(request.order, names)).found
        own = request.erased.own if request.erased else Found()
        at_home = [reports.SearchReport(blaming.OWN_ROWS, own)] * (own != Found())
        return reports.searches(store, members, found) + at_home

    def _file(
        self,
        intake: Callable[[], int],
        wait: bool,
        dry_run: bool,
        on_progress: Callable[[reports.RequestReport], object] | None,
    ) -> reports.RequestReport:
        store = self._store
        with pipeline.receive(store, intake, dry_run=dry_run) as received:
            filed = reports.preview(store, received)
        if not dry_run:
            if received.asked.compromised:
                self._shut_out()
            followed = self._follow_request(received.number, wait, on_progress)
            return replace(followed, warnings=filed.warnings)
        if not received.awaits_search:
            return filed
        searches = self._searches(received)
        rows = sum(site.found.flows for site in searches if site.found)
        return replace(filed, searches=searches, rows=rows)

    def _follow_request(
        self, number: int, wait: bool, on_progress: Callable[[reports.RequestReport], object] | None
    ) -> reports.RequestReport:
        store = self._store
        request = self._follow(
            lambda: reports.request(store, store.requests[number]), wait, on_progress
        )
        return reports.unless_unmet(request) if wait else request

    def _follow(
        self, look: Callable[[], Report], wait: bool, on_progress: Callable[[Report], object] | None
    ) -> Report:
        if wait:
            self._waiter.follow(look, on_progress)
        return look()


def _checked_rounds(model: str, rounds: int) -> int:
    if not 1 <= rounds <= MOST_ROUNDS:
        raise InvalidInput(f"a run has 1 to {MOST_ROUNDS:,} rounds, not {rounds}")
    family_of(model).check_rounds(rounds)
    return rounds


def _selecting(
    addresses: Sequence[str],
    since: Moment | None,
    until: Moment | None,
    time_zone: str | None,
    *,
    keep_out: bool = False,
) -> Callable[..., Selector]:
    select = partial(Selector.of, keep_out=keep_out, calendar=Calendar.of(time_zone))
    return partial(select, addresses=addresses, since=since, until=until)


def _name_of(factory: str | Callable[..., object]) -> str:
    """The folder stores the name, since retraining a class needs a fresh module."""
    if isinstance(factory, str):
        return factory
    name = f"{factory.__module__}:{getattr(factory, '__qualname__', '<unnamed>')}"
    if "<" in name:
        raise InvalidInput("a model's factory is imported by its name; define it at a module's top")
    return name
