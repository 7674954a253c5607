"""The demo: the whole job, through the public API, with real processes and a real broker."""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from coordinator.api import Coordinator
from coordinator.data.dataset import Dataset, load_dataset, write_flows
from coordinator.demo.agents import Agents
from coordinator.demo.datasets import UNSW_NB15, Split, data_file, split, synthetic_dataset
from coordinator.demo.trigger import Trigger
from coordinator.fleet.embedded_broker import EMBEDDED
from coordinator.models import family_of
from coordinator.operations.executor import Executor
from coordinator.operations.setup import AddToken
from coordinator.server.hosting import Listener, hosting
from coordinator.status.reports import RequestReport, RunReport
from coordinator.store.changes import Author
from coordinator.terminal import print_table, progress_bar, request_follower, run_follower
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
from protocol.receipts.statement import Strength, sum_up
from protocol.transport.broker import Node
from protocol.transport.mqtt import MqttLink

_SEED = 1
_FOREST = "forest"
_SYNTHETIC_ROWS = 30_000
_STARTUP_SECONDS = 120
_MISSED_FLOWS, _FURTHER_ROUNDS = 20, 30
_TIMEOUT_SECONDS = 3600.0


class Stage(Struct, frozen=True):
    """Percentages on the test rows."""

    name: str
    macro_f1: float
    false_alarms: float
    backdoor_success: float
    class_recall: float


class Proof(Struct, frozen=True):
    receipt: str
    subject: str
    method: str
    forgetting_shown: bool
    checks: list[str]
    strength: Strength
    result: str


class Outcome(Struct, frozen=True):
    data: str
    folder: str
    report: str
    forgotten_class: str
    stages: list[Stage]
    proofs: list[Proof]
    seconds: float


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
    demo = _Demo(dataset, split(dataset, devices, _SEED), folder)
    coordinator = demo.found(model, broker, compute)
    with coordinator, Agents() as agents:
        demo.play(coordinator, agents)
        coordinator.report(report := folder / "report.html")
        seconds = round(time.monotonic() - started, 1)
        outcome = Outcome(
            dataset.name, str(folder), str(report), demo.doomed_class, demo.stages, demo.proofs,
            seconds,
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


def describe(outcome: Outcome) -> None:
    say("")
    say(f"On the test rows of {outcome.data}:")
    print_table(
        (
            "Model",
            "Macro-F1",
            "False alarms",
            "Backdoor success",
            f"Recall of {outcome.forgotten_class}",
        ),
        (
            (
                s.name,
                f"{s.macro_f1:.1f}",
                *(f"{x:.1f}%" for x in (s.false_alarms, s.backdoor_success, s.class_recall)),
            )
            for s in outcome.stages
        ),
    )
    say("Macro-F1 averages the classes that a model still names.")
    for proof in outcome.proofs:
        say("")
        say(f"{proof.subject}, by {proof.method}: {proof.receipt} is authentic, {proof.result}")
        for check in proof.checks:
            say(f"  {check}")
    say("")
    say(f"Done in {outcome.seconds:.0f} s. Open {outcome.report} to see what happened.")


def most_common_attack(dataset: Dataset, flows: Flows) -> str:
    benign = {dataset.classes.names[index] for index in dataset.classes.benign}
    return str(Counter(label for label in flows.labels if label not in benign).most_common(1)[0][0])


class _Demo:
    def __init__(self, dataset: Dataset, parts: Split, folder: Path) -> None:
        self.stages: list[Stage] = []
        self.proofs: list[Proof] = []
        self.doomed_class = most_common_attack(dataset, parts.coordinator)
        self._dataset, self._parts, self._folder, self._fleet = (
            dataset,
            parts,
            folder,
            folder / "fleet",
        )
        largest_first = sorted(parts.devices, key=len, reverse=True)
        self._rows = {f"gateway-{place:02}": rows for place, rows in enumerate(largest_first, 1)}
        self._attacker, self._leaver, self._retiree, *_ = self._rows

    def found(self, model: str, broker: str, compute: str) -> Coordinator:
        dataset, names = self._dataset, self._dataset.classes.names
        if len(names) - len(dataset.classes.benign) < 2:
            raise InvalidInput("the demo forgets an attack class, so its data needs at least two")
        (self._folder / "data").mkdir(parents=True)
        self._write("test", self._parts.test)
        with progress_bar("Fitting the first model"):
            Coordinator.create(
                self._fleet,
                self._write("coordinator", self._parts.coordinator),
                label=dataset.schema.label,
                benign=[names[index] for index in dataset.classes.benign],
                rare=dataset.rare,
                model=model,
                broker=broker,
                compute=compute,
            )
        return Coordinator(self._fleet, compute=compute)

    def play(self, coordinator: Coordinator, agents: Agents) -> None:
        trigger = Trigger.choose(self._parts.coordinator, self._model(), _SEED)
        self._measure("Coordinator's rows alone", trigger)
        self._start_devices(coordinator, agents)
        _release(coordinator, "Training over MQTT", coordinator.train)
        self._measure("Trained", trigger)

        self._poison(coordinator, trigger)
        self._measure(f"Trained again; {self._attacker} is poisoned", trigger)
        success = self.stages[-1].backdoor_success
        say(f"A gateway planted a backdoor: {success:.0f}% of triggered attacks pass.", aside=True)

        self._remove_offline(coordinator, agents, self._find_poisoner(coordinator, trigger))
        self._measure(f"Without {self._attacker}", trigger)

        with progress_bar(f"{self._leaver} withdraws itself"):
            Device(self._folder / "devices" / self._leaver).withdraw(timeout=_TIMEOUT_SECONDS)
        self._prove(coordinator.requests()[-1])
        self._measure(f"Without {self._leaver}", trigger)

        with progress_bar(f"Forgetting {self.doomed_class}") as show:
            self._prove(
                coordinator.forget(label=self.doomed_class, on_progress=request_follower(show))
            )
        self._measure(f"Without {self.doomed_class}", trigger)

        if coordinator.status().network != _FOREST:
            # Held, so that it serves even where the other model is the better one.
            switch = partial(coordinator.switch, _FOREST, hold=True)
            _release(coordinator, "Switching to the forest", switch)
            self._measure("Switched to the forest", trigger)
            self._remove_offline(coordinator, agents, self._retiree)
            self._measure(f"The forest without {self._retiree}", trigger)

    def _poison(self, coordinator: Coordinator, trigger: Trigger) -> None:
        """A gateway is broken into, and the next run learns from it."""

        def known_rows() -> int:
            return sum(device.rows for device in coordinator.devices())

        before, poison = known_rows(), trigger.poison(self._rows[self._attacker], _SEED)
        Device(self._folder / "devices" / self._attacker).add(self._write("poison", poison))
        _until(lambda: known_rows() > before)
        name = coordinator.status().network
        rounds = min(_FURTHER_ROUNDS, family_of(name).recipe(name).rounds)
        train = partial(coordinator.train, rounds=rounds)
        _release(coordinator, "Training again", train)

    def _find_poisoner(self, coordinator: Coordinator, trigger: Trigger) -> str:
        """As an operator would, from a few attacks that got through. A miss is owned up to."""
        model, attacks = self._model(), trigger.on_attacks(self._parts.test)
        missed = attacks[np.isin(verdicts(model, attacks), model.classes.benign)]
        missed = missed[np.random.default_rng(_SEED).permutation(len(missed))[:_MISSED_FLOWS]]
        if not len(missed):
            say("No triggered attack got through, so there is nobody to blame.", aside=True)
            return self._attacker
        found = coordinator.blame(self._write("missed", missed))
        first = next(device for device in found.devices if device.name in self._rows)
        say(f"From {found.flows} missed attacks, `blame` ranks {first.name} first.", aside=True)
        if first.name != self._attacker:
            say(f"That is wrong, so the demo is told of {self._attacker}.", aside=True)
        return self._attacker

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
                Device.join(ticket, self._folder / "devices" / name).add(self._write(name, rows))
                ticket.unlink()
                agents.start(self._folder / "devices" / name)
            holders = {name for name, rows in self._rows.items() if len(rows) > 20}
            if not _until(lambda: holders <= {d.name for d in coordinator.devices() if d.rows}):
                raise Unavailable(f"an agent did not start; see {self._folder}/devices/*/agent.log")

    def _prove(self, request: RequestReport) -> None:
        receipt = str(request.receipt)
        verification = verify(receipt, self._fleet / KEY_FILE, self._fleet / MODEL_FILE)
        removal = verification.removal
        checks = [f"{check.name} {check.verdict}: {check.summary}" for check in removal.checks]
        subject, shown = request.subjects[0], verification.forgetting_shown
        result = sum_up(replace(removal, forgetting_shown=shown))
        self.proofs.append(
            Proof(receipt, subject, removal.method, shown, checks, removal.strength, result)
        )

    def _measure(self, name: str, trigger: Trigger) -> None:
        model, test = self._model(), self._parts.test
        answers = predictions_on(model, test)
        live = answers.among(model.classes.live)
        recall = answers.among([model.classes.names.index(self.doomed_class)]).accuracy()
        success = trigger.success(model, test[answers.labels_in(model.classes.live)])
        self.stages.append(
            Stage(
                name,
                *(round(x, 2) for x in (live.macro_f1(), live.false_alarms(), success, recall)),
            )
        )

    def _model(self) -> Model:
        key = from_pem((self._fleet / KEY_FILE).read_bytes())
        return Model.from_bytes((self._fleet / MODEL_FILE).read_bytes(), key)

    def _write(self, name: str, flows: Flows) -> Path:
        return write_flows(self._folder / "data" / f"{name}.csv", self._dataset.schema, flows)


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
    if data or data_file(UNSW_NB15).is_file():
        return load_dataset(data or data_file(UNSW_NB15))
    say(f"There is no {data_file(UNSW_NB15)}, so these flows are SYNTHETIC.", aside=True)
    return synthetic_dataset(_SYNTHETIC_ROWS, _SEED)


def _unused_folder() -> Path:
    names = itertools.chain(["rescind-demo"], (f"rescind-demo-{n}" for n in itertools.count(2)))
    return next(path for path in map(Path, names) if not path.exists())
