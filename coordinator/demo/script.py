"""The demo: the whole job, through the public API, with real processes and a real broker."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from coordinator.api import Coordinator
from coordinator.data.dataset import Dataset, load_dataset, write_flows
from coordinator.demo.agents import Agents
from coordinator.demo.datasets import Split, split, synthetic_dataset
from coordinator.demo.outcome import Outcome, Proof, Stage
from coordinator.demo.trigger import Trigger
from coordinator.fleet.embedded_broker import EMBEDDED
from coordinator.models import family_of
from coordinator.operations.executor import Executor
from coordinator.operations.setup import AddToken
from coordinator.server.hosting import Listener, hosting
from coordinator.status.reports import RequestReport, RunReport
from coordinator.store.changes import Author
from coordinator.terminal import progress_bar, request_follower, run_follower
from coordinator.training.metrics import predictions_on
from edge_sdk import Device, verify
from edge_sdk.common.cli.shell import say
from edge_sdk.common.learning.inference import verdicts
from edge_sdk.common.storage.files import require_empty
from edge_sdk.common.storage.layout import KEY_FILE, MODEL_FILE
from protocol.crypto.keys import from_pem
from protocol.errors import InvalidInput, Unavailable, Unmet
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.receipts.statement import sum_up
from protocol.transport.broker import Node
from protocol.transport.mqtt import MqttLink

_SEED = 1
_FOREST = "forest"
# Enough, and dealt evenly enough, for each gateway to leave a trace that the audit can test.
_SYNTHETIC_ROWS, _SKEW = 20_000, 5.0
_SPREAD = 0.65  # the classes overlap little, so forgetting one spares the others
_STARTUP_SECONDS = 120
_MISSED_FLOWS, _INFECTED_FLOWS = 20, 200
_INFECTED, _VISITOR, _SERVER = "10.0.0.66", "10.0.0.7", "192.0.2.1"
_TIMEOUT_SECONDS = 3600.0


@contextmanager
def played(
    data: Path | None, folder: Path | None, *, devices: int, model: str, broker: str, compute: str
) -> Iterator[tuple[Outcome, Coordinator]]:
    """The fleet goes on running for as long as the block does."""
    started, folder = time.monotonic(), folder or _unused_folder()
    require_empty(folder)
    family_of(model).prepare(compute)  # a missing library is named before anything is written
    if broker != EMBEDDED:
        if not Node.parse(broker).loopback or Node.parse(broker).encrypted:
            raise InvalidInput("the demo runs on this machine; give it mqtt://127.0.0.1:PORT")
        MqttLink(broker, "", "rescind/probe").close()  # fails now, before anything is written
    dataset = _dataset(data)
    if dataset.schema.shape:
        raise InvalidInput("the demo plants its backdoor in flows; give it a table, not arrays")
    say(f"{dataset.name}: {len(dataset.flows):,} flows, {devices} devices, in {folder}", aside=True)
    demo = _Demo(dataset, split(dataset, devices, _SEED, skew=_SKEW), folder)
    is_forest = family_of(model).books == "statistics"
    coordinator = demo.found(model if is_forest else _FOREST, broker, compute)
    with coordinator, Agents() as agents:
        demo.play_forest(coordinator, agents)
        if not is_forest:
            demo.play_network(coordinator, agents, model)
        coordinator.report(report := folder / "report.html")
        seconds = round(time.monotonic() - started, 1)
        outcome = Outcome(
            dataset.name, str(folder), str(report), demo.doomed_class, demo.stages, demo.proofs,
            demo.findings, seconds,
        )  # fmt: skip
        yield outcome, coordinator


def leave_in_the_console(outcome: Outcome, coordinator: Coordinator, compute: str) -> None:
    """Until Ctrl-C."""
    folder = Path(outcome.folder, "fleet")
    token = Executor.open(folder, Author.owner("shell")).run(AddToken("demo", "operator"))
    hosted = hosting(folder, Listener("127.0.0.1", 0), coordinator.troubles, compute)
    with suppress(KeyboardInterrupt), hosted as url:
        say(f"The fleet is still running. Its console is at {url}", aside=True)
        say(f"Sign in with {token}", aside=True)
        say("Ctrl-C stops it.", aside=True)
        coordinator.wait()


def most_common_attack(dataset: Dataset, flows: Flows) -> str:
    benign = {dataset.classes.names[index] for index in dataset.classes.benign}
    return str(Counter(label for label in flows.labels if label not in benign).most_common(1)[0][0])


class _Demo:
    def __init__(self, dataset: Dataset, parts: Split, folder: Path) -> None:
        self.stages: list[Stage] = []
        self.proofs: list[Proof] = []
        self.findings: list[str] = []
        self.doomed_class = most_common_attack(dataset, parts.coordinator)
        self._dataset, self._parts = dataset, parts
        self._folder, self._fleet = folder, folder / "fleet"
        largest_first = sorted(parts.devices, key=len, reverse=True)
        self._rows = {f"gateway-{place:02}": rows for place, rows in enumerate(largest_first, 1)}
        self._attacker, self._leaver, self._retiree, *_ = self._rows

    def found(self, model: str, broker: str, compute: str) -> Coordinator:
        dataset, names = self._dataset, self._dataset.classes.names
        if len(names) - len(dataset.classes.benign) < 2:
            raise InvalidInput("the demo forgets an attack class, so its data needs at least two")
        (self._folder / "data").mkdir(parents=True)
        self._write("test", self._parts.test)
        own = self._parts.coordinator
        with progress_bar("Fitting the first model") as show:
            Coordinator.create(
                self._fleet,
                self._write("coordinator", own, _hosts(len(own))),
                label=dataset.schema.label,
                benign=[names[index] for index in dataset.classes.benign],
                rare=dataset.rare,
                model=model,
                broker=broker,
                compute=compute,
                on_progress=show,
            )
        self._trigger = Trigger.choose(self._parts.coordinator, self._model(), _SEED)
        return Coordinator(self._fleet, compute=compute)

    def play_forest(self, coordinator: Coordinator, agents: Agents) -> None:
        self._measure("Coordinator's rows alone")
        self._start_devices(coordinator, agents)
        _release(coordinator, "Training over MQTT", coordinator.train)
        self._measure("The forest, trained")

        self._poison(coordinator)
        self._measure(f"Trained again; {self._attacker} is poisoned")
        success = self.stages[-1].backdoor_success
        say(f"A gateway planted a backdoor: {success:.0f}% of triggered attacks pass.", aside=True)
        self._blame(coordinator)
        self._remove_offline(coordinator, agents, self._attacker)
        self._measure(f"Without {self._attacker}")

        self._find_infected_host()
        self._erase_visitor(coordinator, agents)
        self._measure(f"Without the flows of {_VISITOR}")

    def play_network(self, coordinator: Coordinator, agents: Agents, model: str) -> None:
        """Each of a network's methods gets the request that it is for."""
        # Held, so that it serves even where the forest is the better model.
        _release(
            coordinator, f"Switching to {model}", partial(coordinator.switch, model, hold=True)
        )
        self._measure(f"Switched to {model}")

        with progress_bar(f"{self._leaver} withdraws itself"):
            self._device(self._leaver).withdraw(timeout=_TIMEOUT_SECONDS)
        self._prove(coordinator.requests()[-1])
        self._measure(f"Without {self._leaver}")

        self._forget_class(coordinator, f"Forgetting {self.doomed_class}", "auto")
        self._measure(f"Without {self.doomed_class}")

        self._remove_offline(coordinator, agents, self._retiree)
        self._measure(f"Without {self._retiree}")

        if any(proof.strength == "suppressed" for proof in self.proofs):
            self._forget_class(coordinator, "Making that exact", "retrain")
            self._measure("Retrained")

    def _forget_class(self, coordinator: Coordinator, title: str, method: str) -> None:
        forget = partial(coordinator.forget, label=self.doomed_class, method=method)
        with progress_bar(title) as show:
            self._prove(forget(on_progress=request_follower(show)))

    def _find_infected_host(self) -> None:
        """One host sends attacks, among the site's ordinary flows."""
        test = self._parts.test
        ordinary = test[np.isin(test.labels, self._trigger.benign)]
        attacks = test[test.labels == self.doomed_class][:_INFECTED_FLOWS]
        hosts = _hosts(len(ordinary)) + [_INFECTED] * len(attacks)
        log = self._write("today", Flows.concatenate([ordinary, attacks]), hosts)
        found = list(self._device(self._leaver).find(log))
        self.findings = [finding.summary for finding in found]
        say(
            f"{self._leaver} reads {len(hosts):,} flows, and has {len(found)} finding(s).",
            aside=True,
        )

    def _erase_visitor(self, coordinator: Coordinator, agents: Agents) -> None:
        """A person asks to be erased, while a gateway that has their flows is away."""
        agents.stop(away := self._retiree)
        with progress_bar(f"Erasing {_VISITOR}") as show:
            request = coordinator.erase([_VISITOR], on_progress=request_follower(show))
        waiting = ", ".join(request.outstanding)
        say(f"The receipt is an interim one, since {waiting} has yet to search.", aside=True)

        def latest() -> RequestReport:
            return next(each for each in coordinator.requests() if each.number == request.number)

        with progress_bar(f"{away} comes back"):
            agents.start(self._folder / "devices" / away)
            if not _until(lambda: latest().state == "deployed"):
                raise Unavailable(f"the erasure did not end: {latest().activity}")
        coordinator.export(request.number, bundle := self._folder / "audit", audit=True)
        self._prove(latest(), bundle)

    def _poison(self, coordinator: Coordinator) -> None:
        """A gateway is broken into, and the next run learns from it."""

        def known_rows() -> int:
            return sum(device.rows for device in coordinator.devices())

        before, poison = known_rows(), self._trigger.poison(self._rows[self._attacker], _SEED)
        self._device(self._attacker).add(self._write("poison", poison))
        _until(lambda: known_rows() > before)
        _release(coordinator, "Training again", coordinator.train)

    def _blame(self, coordinator: Coordinator) -> None:
        """As an operator would, from a few attacks that got through. A miss is owned up to."""
        model, attacks = self._model(), self._trigger.on_attacks(self._parts.test)
        missed = attacks[np.isin(verdicts(model, attacks), model.classes.benign)]
        missed = missed[np.random.default_rng(_SEED).permutation(len(missed))[:_MISSED_FLOWS]]
        if not len(missed):
            say("No triggered attack got through, so there is nobody to blame.", aside=True)
            return
        found = coordinator.blame(self._write("missed", missed))
        first = next(device for device in found.devices if device.name in self._rows)
        say(f"From {found.flows} missed attacks, `blame` ranks {first.name} first.", aside=True)
        if first.name != self._attacker:
            say(f"That is wrong, so the demo is told of {self._attacker}.", aside=True)

    def _remove_offline(self, coordinator: Coordinator, agents: Agents, name: str) -> None:
        agents.stop(name)
        forget = partial(coordinator.forget, devices=[name], compromised=name == self._attacker)
        with progress_bar(f"Removing {name}, now offline") as show:
            self._prove(forget(on_progress=request_follower(show)))

    def _start_devices(self, coordinator: Coordinator, agents: Agents) -> None:
        with progress_bar("Starting the devices") as show:
            tickets = coordinator.enroll(*self._rows, into=self._folder)
            for done, (ticket, (name, rows)) in enumerate(
                zip(tickets, self._rows.items(), strict=True)
            ):
                show(name, done / len(tickets))
                hosts = _hosts(len(rows))
                hosts[::100] = [_VISITOR] * len(hosts[::100])
                device = Device.join(ticket, self._folder / "devices" / name)
                device.add(self._write(name, rows, hosts))
                ticket.unlink()
                agents.start(self._folder / "devices" / name)
            holders = {name for name, rows in self._rows.items() if len(rows) > 20}
            if not _until(lambda: holders <= {d.name for d in coordinator.devices() if d.rows}):
                raise Unavailable(f"an agent did not start; see {self._folder}/devices/*/agent.log")

    def _prove(self, request: RequestReport, audit: Path | None = None) -> None:
        receipt, model = str(audit or request.receipt), None if audit else self._fleet / MODEL_FILE
        verification = verify(receipt, self._fleet / KEY_FILE, model, recompute=bool(audit))
        removal, shown = verification.removal, verification.forgetting_shown
        checks = [f"{check.name} {check.verdict}: {check.summary}" for check in removal.checks]
        subject = _VISITOR if audit else request.subjects[0]
        result = sum_up(replace(removal, forgetting_shown=shown))
        self.proofs.append(
            Proof(
                receipt,
                subject,
                removal.method,
                shown,
                checks,
                removal.strength,
                result,
                bool(audit),
            )
        )

    def _measure(self, name: str) -> None:
        model, test = self._model(), self._parts.test
        answers = predictions_on(model, test)
        live = answers.among(model.classes.live)
        recall = answers.among([model.classes.names.index(self.doomed_class)]).accuracy()
        success = self._trigger.success(model, test[answers.labels_in(model.classes.live)])
        self.stages.append(
            Stage(
                name,
                *(round(x, 2) for x in (live.macro_f1(), live.false_alarms(), success, recall)),
            )
        )

    def _model(self) -> Model:
        key = from_pem((self._fleet / KEY_FILE).read_bytes())
        return Model.from_bytes((self._fleet / MODEL_FILE).read_bytes(), key)

    def _device(self, name: str) -> Device:
        return Device(self._folder / "devices" / name)

    def _write(self, name: str, flows: Flows, hosts: list[str] | None = None) -> Path:
        """With `hosts`, each flow gets made-up ends and a time within the last hour."""
        path, origins = self._folder / "data" / f"{name}.csv", {}
        if hosts:
            start = datetime.now(timezone.utc) - timedelta(hours=1)
            times = (start + timedelta(hours=n / len(hosts)) for n in range(len(hosts)))
            origins["time"] = [each.isoformat() for each in times]
            origins |= {"src_ip": hosts, "dest_ip": [_SERVER] * len(hosts)}
        return write_flows(path, self._dataset.schema, flows, **origins)


def _hosts(count: int) -> list[str]:
    return [f"10.0.1.{1 + n % 200}" for n in range(count)]


def _release(coordinator: Coordinator, title: str, start: Callable[..., RunReport]) -> None:
    """The demo is its own operator, and promotes a model that is held."""
    try:
        with progress_bar(title) as show:
            start(on_progress=run_follower(show))
    except Unmet:
        if not coordinator.status().held:
            raise
    if held := coordinator.status().held:
        say(f"The demo promotes the held model of run {held.number}.", aside=True)
        coordinator.promote()
        _until(
            lambda: all(
                d.up_to_date for d in coordinator.devices() if d.online and d.state == "active"
            )
        )


def _until(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + _STARTUP_SECONDS
    while not (is_so := condition()) and time.monotonic() < deadline:
        time.sleep(0.2)
    return is_so


def _dataset(data: Path | None) -> Dataset:
    if data:
        return load_dataset(data)
    say("These flows are SYNTHETIC. For real ones, give --data.", aside=True)
    return synthetic_dataset(_SYNTHETIC_ROWS, _SEED, _SPREAD)


def _unused_folder() -> Path:
    names = itertools.chain(["rescind-demo"], (f"rescind-demo-{n}" for n in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())
