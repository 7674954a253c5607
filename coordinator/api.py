"""Rescind from Python: each method builds a command of `operations/`, and has it carried out."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from coordinator.data.dataset import Files, load_dataset, without_rows
from coordinator.extras import require_extra
from coordinator.fleet.pki.broker_choice import BrokerChoice
from coordinator.incidents.blame import BlameReport
from coordinator.incidents.trials import TrialReport
from coordinator.models.family import unseen
from coordinator.operations import incidents, looking, removal, settings, setup, training, upkeep
from coordinator.operations.command import Progress
from coordinator.operations.executor import Executor
from coordinator.operations.uploads import Local, Upload
from coordinator.service.startup import Serving, Settings
from coordinator.status import reports, site_reports
from coordinator.status.orders import OrdersReport
from coordinator.store.changes import Author
from coordinator.unlearning.custom import Unlearn
from coordinator.unlearning.registry import configured
from edge_sdk.common.diagnosis import Diagnosis
from edge_sdk.common.readers.admission import Added
from edge_sdk.common.readers.sources import Source
from edge_sdk.common.storage.files import StrPath, require_empty, write_atomically
from protocol.errors import InvalidInput, RescindError
from protocol.receipts.selector import Moment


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
        self._executor = Executor.open(Path(folder), Author.owner("Python"), compute)
        self._context = self._executor.context
        self._context.methods = own = dict(methods or {})
        configured(own=own)  # a name that is taken fails now
        self._settings = Settings(
            compute,
            withdrawal_method,
            arfu_profile,
            feddam_profile,
            feddam_aggregation,
            metrics_port,
            own,
        )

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
        on_progress: Callable[[str, float], None] = unseen,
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
            compute=compute, entropy=secrets.token_bytes, progress=on_progress,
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
        self._executor.run(upkeep.Backup(Path(file)))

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
        enroll = setup.Enroll(list(names), replace, broker_user, broker_password)
        return setup.write_tickets(self._executor.run, enroll, Path(into))

    def revoke(self, *names: str) -> None:
        """Shut devices out, at once. What they taught the model stays until `forget`."""
        self._executor.run(setup.Revoke(list(names)))

    def acl(self) -> str:
        """Who may read and write which topics, in Mosquitto's syntax."""
        return self._executor.run(setup.ShowAcl())

    def group(self, group: str, *names: str) -> None:
        """Put devices in a group, or with an empty name in none."""
        self._executor.run(settings.Group(list(names), group))

    def limit(
        self, *, devices: Sequence[str] = (), group: str | None = None, **limits: int | None
    ) -> None:
        """Order limits like `Device.limit`, for `devices`, a `group` or all. None unsets."""
        everyone = not devices and group is None
        order = settings.SetLimits(limits, devices=_listed(devices), group=group, everyone=everyone)
        self._executor.run(order)

    def orders(self) -> OrdersReport:
        return self._executor.run(settings.ShowOrders())

    def train(
        self,
        *,
        rounds: int | None = None,
        from_scratch: bool = False,
        hold: bool = False,
        wait: bool = True,
        on_progress: Progress[reports.RunReport] = None,
    ) -> reports.RunReport:
        """A model that is clearly worse at any site is held, which raises unless `hold` asks it."""
        train = training.Train(from_scratch, rounds=rounds, hold=hold)
        return self._executor.complete(train, wait, on_progress)

    def switch(
        self,
        model: str | Callable[[tuple[int, ...], int], object],
        *,
        rounds: int | None = None,
        hold: bool = False,
        wait: bool = True,
        on_progress: Progress[reports.RunReport] = None,
    ) -> reports.RunReport:
        """Train another model from scratch. The present one serves until that passes the gate."""
        switch = training.Switch(_name_of(model), rounds=rounds, hold=hold)
        return self._executor.complete(switch, wait, on_progress)

    def evaluate(self) -> site_reports.EvaluationReport:
        """Have each site judge the model in service, and the held one if there is one.

        While nobody serves, these are the last scores that they gave.
        """
        return self._executor.run(training.Evaluate())

    def promote(self) -> reports.ModelReport:
        """Put the held model in service."""
        return self._executor.run(training.Promote())

    def discard(self) -> reports.RunReport:
        """Delete the held model."""
        return self._executor.run(training.Discard())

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
        on_progress: Progress[reports.RequestReport] = None,
    ) -> reports.RequestReport:
        """Remove `devices`, or the class `label`. The request is stored even if nobody serves.

        A dry run checks the request and reports it as it would be received. What was removed
        approximately can be named again with `strict` or `method="retrain"`, and is retrained.
        A `reference` goes into the receipt, and `status` warns as the `due` date nears.
        """
        forget = removal.Forget(
            _listed(devices), label, method, compromised, strict,
            reference=reference, due=_written(due), dry_run=dry_run,
        )  # fmt: skip
        return self._executor.complete(forget, wait, on_progress)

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
        on_progress: Progress[reports.RequestReport] = None,
    ) -> reports.RequestReport:
        """Like `forget`, for the flows of some `addresses` or ranges, of a period, or of both.

        It covers the whole fleet and the coordinator's own rows, or else only `devices`. A time
        without a zone is in `time_zone` or else this machine's, and a date stands for its day.
        With `keep_out`, the addresses' future flows are refused too. A dry run has each site count
        what it would delete. While sites are `outstanding`, the receipt is an interim one, and the
        request goes on by itself. With `strict`, their parts leave the model at once.
        """
        erase = removal.Erase(
            _listed(addresses), _written(since), _written(until), _listed(devices), keep_out,
            time_zone, method, strict, reference=reference, due=_written(due), dry_run=dry_run,
        )  # fmt: skip
        return self._executor.complete(erase, wait, on_progress)

    def close_request(
        self,
        request: int,
        *,
        devices: Sequence[str] = (),
        wait: bool = True,
        on_progress: Progress[reports.RequestReport] = None,
    ) -> reports.RequestReport:
        """Declare the sites that an erasure awaits, or only `devices`, gone for good.

        They are revoked, all that they taught leaves the model, and the receipt says so.
        """
        return self._executor.complete(removal.Close(request, _listed(devices)), wait, on_progress)

    def blame(self, flows: Source, *, should_be: str | None = None) -> BlameReport:
        """Rank the devices by their share of the model's wrong answers to `flows`.

        The right class is `should_be`, or a flow's label. Without either, nobody is a suspect.
        """
        return self._executor.run(incidents.Blame(Local.of(flows), should_be))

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
    ) -> TrialReport:
        """What `forget` or `erase` would make of the model. While nobody serves, no site judges."""
        trial = incidents.Trial(
            _listed(devices), label, _listed(addresses), _written(since), _written(until),
            time_zone, None if flows is None else Local.of(flows), method,
        )  # fmt: skip
        return self._executor.run(trial)

    def pause(self, *names: str) -> reports.ModelReport:
        """Keep devices out of training and of the gate. A forest also leaves their part out."""
        return self._executor.run(incidents.Pause(list(names)))

    def resume(self, *names: str) -> reports.ModelReport:
        return self._executor.run(incidents.Resume(list(names)))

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
        relabel: bool = False,
        check_only: bool = False,
    ) -> Added:
        """Store more rows of the coordinator's own, as `Device.add` does.

        With `check_only` they are attacks that teach nothing, and that no run may stop catching.
        """
        rows, signatures = Local.of(source, on_bad_row), list[Upload](map(Local.of, alerts))
        add = training.AddRows(
            rows, label, signatures, False, again, time_zone, dates, relabel, check_only
        )
        return self._executor.run(add).added

    def remove_rows(
        self,
        source: Source,
        *,
        reference: str = "",
        due: Moment | None = None,
        wait: bool = True,
        dry_run: bool = False,
        on_progress: Progress[reports.RequestReport] = None,
    ) -> reports.RequestReport:
        """Like `forget`, for rows of the coordinator's own, which no device's removal covers."""
        remove = removal.RemoveRows(
            Local.of(source), reference=reference, due=_written(due), dry_run=dry_run
        )
        return self._executor.complete(remove, wait, on_progress)

    def add_class(self, name: str, *, benign: bool = False) -> reports.ModelReport:
        return self._executor.run(training.AddClass(name, benign))

    def limit_false_alarms(
        self, percent: float | None, *, from_sites: bool = False
    ) -> reports.ModelReport:
        """Fit the alert threshold of this and every later model to a budget, or to none.

        It is kept on the sites' held-back benign rows with `from_sites`, and also where the
        coordinator has too few of its own. The fleet must then be served.
        """
        return self._executor.run(training.LimitFalseAlarms(percent, from_sites))

    def schedule(self, every: timedelta | str | None) -> reports.ScheduleReport | None:
        """Train through the gate that often, such as "24h", if there are new rows. None ends it."""
        period = f"{every.total_seconds():.0f}s" if isinstance(every, timedelta) else every
        return self._executor.run(training.Schedule(period))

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
        ca, known = upkeep.authority_at(broker_ca), dict(logins or {})
        move = upkeep.MoveBroker(broker, ca, broker_user, broker_password, known, allow_plain_tcp)
        return self._executor.run(move)

    def finish_move(self) -> reports.MoveReport:
        """Give up on the devices that are still at the old broker, which the report names."""
        return self._executor.run(upkeep.FinishMove())

    def cancel_move(self) -> reports.MoveReport:
        """Go back to the old broker. Devices that have left it are told to return."""
        return self._executor.run(upkeep.CancelMove())

    def rotate_key(self) -> reports.KeyReport:
        """Sign with a new key from now on. The first `coordinator.pub` still verifies it all."""
        return self._executor.run(upkeep.RotateKey())

    def report(self, file: StrPath) -> None:
        """Write one HTML file about the fleet, its model and every removal."""
        write_atomically(Path(file), self._executor.run(looking.Report()))

    def retry(
        self,
        request: int,
        *,
        method: str = "auto",
        reference: str = "",
        wait: bool = True,
        on_progress: Progress[reports.RequestReport] = None,
    ) -> reports.RequestReport:
        """Try a failed request again. With `method="retrain"`, one that was met approximately
        is met once more, exactly, under a new number.
        """
        return self._executor.complete(removal.Retry(request, method, reference), wait, on_progress)

    def rollback(self) -> reports.ModelReport:
        """Undo the last training run, unless a removal has followed it."""
        return self._executor.run(training.Rollback())

    def export(
        self, request: int, folder: StrPath, *, with_model: bool = False, audit: bool = False
    ) -> None:
        """Write a request's latest receipt and its certificate to a folder, for the asker.

        `with_model` it has today's, but not what opens the addresses. For an `audit` it also has
        every site's counts, from which `verify` can recompute that model.
        """
        export = removal.ExportAudit(request) if audit else removal.Export(request, with_model)
        removal.unpack_bundle(self._executor.run(export), Path(folder))

    def doctor(self) -> list[Diagnosis]:
        """Try each link from here to the devices."""
        return self._executor.run(upkeep.Doctor())

    def status(self) -> reports.FleetReport:
        return self._executor.run(looking.Status())

    def devices(self) -> list[reports.DeviceReport]:
        return self._executor.every(looking.ListDevices)

    def requests(self) -> list[reports.RequestReport]:
        return self._executor.every(removal.ListRequests)

    def classes(self) -> list[reports.ClassReport]:
        return self._executor.every(looking.ListClasses)

    def alerts(self) -> list[reports.AlertReport]:
        """The last two days' counts by hour and class, of the devices that share them."""
        return self._executor.every(looking.ListAlerts)

    def models(self) -> list[reports.ModelReport]:
        return self._executor.every(looking.ListModels)

    def start(self) -> None:
        """Serve in the background."""
        require_extra()
        from coordinator.service.startup import serve

        self._context.service = serve(self._context.store.folder, self._settings)

    def wait(self) -> None:
        """Block until the service is stopped, and raise if it failed."""
        if service := self._context.service:
            service.wait()

    def troubles(self) -> list[str]:
        """Why the service that was started here cannot do its work now. Safe from any thread."""
        service = self._context.service
        return service.troubles() if isinstance(service, Serving) else ["it was not started"]

    def stop(self) -> None:
        service, self._context.service = self._context.service, None
        if service:
            service.stop()

    def __enter__(self) -> "Coordinator":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


def _name_of(factory: str | Callable[..., object]) -> str:
    """The folder stores the name, since retraining a class needs a fresh module."""
    if isinstance(factory, str):
        return factory
    name = f"{factory.__module__}:{getattr(factory, '__qualname__', '<unnamed>')}"
    if "<" in name:
        raise InvalidInput("a model's factory is imported by its name; define it at a module's top")
    return name


def _listed(names: Sequence[str]) -> list[str]:
    if isinstance(names, str):
        raise InvalidInput(f"give devices and addresses as a list, such as [{names!r}]")
    return list(names)


def _written(moment: Moment | None) -> str | None:
    return moment.isoformat() if isinstance(moment, date) else moment
