"""A fleet's life, while a fault strikes in each phase. Then count what went wrong."""

import random
import shutil
import signal
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.processes import Process, python
from benchmarks.suites.faults import checks
from benchmarks.suites.faults.checks import miscounted
from benchmarks.suites.faults.rig import Rig
from benchmarks.witness import INSTALL
from benchmarks.workspace import Figures
from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.ledger import to_float
from coordinator.store.queries import Evaluation
from coordinator.store.records import Request, Run, device_of_source
from coordinator.store.scores import LATEST
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.storage.layout import MODEL_FILE, receipt_path
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DATABASE, DeviceStore
from protocol.arrays import Floats
from protocol.errors import RescindError
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.receipts import receipt

_REMOVING = ("unlearning", "auditing", "shipping")
PHASES = ("joining", "adding", "training", "evaluating", *_REMOVING, "switching")
NEWCOMER = "newcomer"
_TRAINING = {"tally": "training", "evaluate": "evaluating"}  # by step
_TIMEOUT_SECONDS = 600.0


class Episode:
    def __init__(
        self,
        rig: Rig,
        held: Mapping[str, Flows],
        spare: Flows,
        seed: int,
        order: Callable[[str], str],
    ) -> None:
        """`order` gives the next fault for a phase."""
        self._rig, self._spare, self._random = rig, spare, random.Random(seed)
        self._store, self._operator = Store(rig.folder / "fleet"), Coordinator(rig.folder / "fleet")
        self._devices = {name: DeviceStore(rig.folder / "devices" / name) for name in held}
        self._held = dict(held)  # what each device should hold
        self._staying = self._random.sample(sorted(held), len(held))
        self._order, self._counts = order, Counter[str]()
        self._accepted: list[Callable[[], int]] = []  # each gives its request's number, or 0
        self._receipts: dict[int, bytes] = {}  # each request's final one
        self._served, self._first_model = set[str](), self._store.model.digest
        self._is_joining = False
        self._past: dict[str, list[checks.Snapshot]] = {}  # which a forest may have counted
        self._settle()

    def play(self) -> None:
        was_forest = self._is_forest()
        self.join(times=2)
        for turn, part in enumerate(np.array_split(np.arange(len(self._spare)), 3)):
            self.add(self._spare[part], None if turn else NEWCOMER)
            if was_forest:
                self.count()
        if not was_forest:
            self.train(rounds=16, faults=4)
        self.evaluate()
        self.withdraw(whole=False)
        for mishap in ("away", "put back"):
            self.erase(mishap)
        self.forget_class()
        self.withdraw(whole=True)
        self.forget_device()
        self.switch("edge" if was_forest else "forest")

    def join(self, times: int) -> None:
        """A new device joins, and then again with a new ticket, as if it had lost its folder."""
        rig, folder, self._is_joining = self._rig, self._rig.folder / "devices" / NEWCOMER, True
        for turn in range(times):
            shutil.rmtree(folder, ignore_errors=True)
            (ticket,) = self._operator.enroll(NEWCOMER, into=rig.folder, replace=turn > 0)
            rig.readdress(ticket)
            self._join_once(ticket, folder, packets=1 + 2 * (turn % 2))
        self._is_joining, rig.command = False, None
        self._devices[NEWCOMER], self._held[NEWCOMER] = DeviceStore(folder), self._spare[:0]
        self._staying.insert(self._random.randint(0, len(self._staying)), NEWCOMER)
        rig.start_agent(NEWCOMER)
        self._until(self._devices[NEWCOMER].model)

    def _join_once(self, ticket: Path, folder: Path, packets: int) -> None:
        """The first packet asks for admission, and the third for the model."""
        rig, due = self._rig, self._rig.relay.carried[NEWCOMER] + packets
        joining = rig.command = Process(python("edge_sdk", "join", ticket, "--dir", folder))

        def has_ended() -> bool:
            return joining.running.poll() is not None

        self._until(lambda: rig.relay.carried[NEWCOMER] >= due or has_ended())
        self._strike("joining", NEWCOMER)
        self._until(lambda: has_ended() and rig.healed)
        if joining.running.returncode and not _has_model(folder):
            self._counts["joins_resumed"] += 1  # by the same command, as the manual says
            joining.start()
            self._until(has_ended)
            self._counts["failed_joins"] += joining.running.returncode != 0

    def add(self, flows: Flows, name: str | None = None) -> None:
        name, schema = name or self._random.choice(self._staying), self._store.model.encoder.schema
        device, file = self._devices[name], self._rig.folder / "more.csv"
        before, _ = device.rows.total(), write_flows(file, schema, flows)
        adding = Process(python("edge_sdk", "add", file, "--dir", device.folder))
        self._rig.command, moment = adding, time.monotonic() + self._random.uniform(0.1, 0.8)
        self._until(lambda: time.monotonic() > moment or adding.running.poll() is not None)
        self._strike("adding", name)
        self._until(lambda: adding.running.poll() is not None and self._rig.healed)
        self._rig.command = None
        # One that was killed may have stored all of the file, but never a part.
        if adding.running.returncode == 0 or device.rows.total() > before:
            self._held[name] = Flows.concatenate([self._held[name], flows])

    def train(self, rounds: int, faults: int) -> None:
        """A network's run."""
        self._settle()
        store, classes = self._store, len(self._store.model.classes.names)
        rows = {n: d.rows.counts(classes, training_only=True) for n, d in self._devices.items()}
        before, sent = self._entries(), len(self._rig.sent)
        traps = self._set_traps({"evaluate": "evaluating"})
        number = self._operator.train(rounds=rounds, wait=False).number

        def has_done(rounds: int) -> bool:
            run = store.runs[number]
            return run.ended or len(run.curve) >= rounds

        for done in range(faults):
            self._until(partial(has_done, rounds * done // faults + 1))
            self._strike("training")
        self._spring(traps, lambda: store.runs[number].ended)
        released = self._conclude(number).released
        self._counts["miscounted_updates"] += miscounted(
            {name: entry - before[name] for name, entry in self._entries().items()},
            self._rig.sent[sent:],
            {name: sum(counts) for name, counts in rows.items()},
            sum(store.own_rows["seed"].copies),
            rounds * released,
        )

    def count(self) -> None:
        """A forest's run."""
        self._settle()
        traps = self._set_traps(_TRAINING)
        number = self._operator.train(wait=False).number
        self._spring(traps, lambda: self._store.runs[number].ended)
        self._conclude(number)

    def evaluate(self) -> None:
        self._settle()
        store, traps = self._store, self._set_traps({"evaluate": "evaluating"})
        store.queries.ask(Evaluation())  # as the command does before it waits
        self._spring(traps, lambda: not store.queries.next())
        self._until(lambda: not store.queries.next())
        scores = store.scores[LATEST]
        self._counts["lost_requests"] += bool(store.queries.next())
        self._counts["sites_judged"] += len(scores)
        self._counts["miscounted_scores"] += sum(
            checks.misjudged(score.cells, self._devices[name], store.model)
            for name, score in scores.items()
        )

    def switch(self, model: str) -> None:
        """It is held and promoted, so that the fleet switches whichever model is the better."""
        self._settle()
        steps = _TRAINING | {"tally": "switching", "train": "switching"}
        traps, rounds = self._set_traps(steps), None if model == "forest" else 2
        number = self._operator.switch(model, rounds=rounds, hold=True, wait=False).number
        self._spring(traps, lambda: self._store.runs[number].ended)
        self._conclude(number)
        self._counts["failed_switches"] += self._store.network != model

    def withdraw(self, *, whole: bool) -> None:
        name = self._staying.pop() if whole else self._staying[0]
        device, rows = self._devices[name], self._held[name]
        if whole:
            asked = withdrawing.withdraw_device(device)
        else:
            rows = rows[:200]
            asked = withdrawing.withdraw_rows(device, [Batch("", rows, list(range(len(rows))))])
        gone, self._past[name] = set(_keys(rows)), []
        self._held[name] = self._held[name][
            np.array([k not in gone for k in _keys(self._held[name])])
        ]
        self._follow(lambda: self._filed(asked), name)

    def forget_device(self) -> None:
        name = self._staying.pop()
        number = self._operator.forget(devices=[name], wait=False).number
        self._held[name], self._past[name] = self._held[name][:0], []
        self._follow(lambda: number)

    def erase(self, mishap: str) -> None:
        """A new host's flows at two devices, of which one is away or is put back from a copy."""
        rig, names = self._rig, self._random.sample(self._staying, 2)
        host, flows = checks.host_flows(self._spare, len(self._accepted))
        for name in names:
            checks.give(self._devices[name], flows)
        self._settle()
        if self._is_forest():
            self.count()
        unlucky, copy = names[0], rig.folder / "copy"
        rig.stop_agent(unlucky)
        if mishap == "put back":
            shutil.copytree(self._devices[unlucky].folder, copy)
            rig.start_agent(unlucky)
        number = self._operator.erase([host], wait=False).number
        self._past |= {name: [] for name in names}
        self._follow(lambda: number, names[1])
        if mishap == "put back":
            rig.stop_agent(unlucky)
            self._devices[unlucky].database.close()
            shutil.rmtree(folder := self._devices[unlucky].folder)
            self._devices[unlucky] = DeviceStore(copy.rename(folder))
        rig.start_agent(unlucky)
        self._until(lambda: self._store.requests[number].state == "deployed")
        erased = self._devices[unlucky].erasures
        order = self._store.orders[-1].selector.id
        self._until(lambda: (done := erased.get(order)) and done.is_scrubbed)
        self._until(lambda: not self._stale_devices())
        folders = [self._store.folder, *(device.folder for device in self._devices.values())]
        self._counts["kept_traces"] += sum(checks.holds(each, host) for each in folders)

    def forget_class(self) -> None:
        classes, labels = self._store.model.classes, Counter(self._spare.labels)
        label = max(
            (classes.names[i] for i in classes.live if i not in classes.benign),
            key=labels.__getitem__,
        )
        number = self._operator.forget(label=label, wait=False).number
        self._held = {name: rows[rows.labels != label] for name, rows in self._held.items()}
        self._follow(lambda: number)

    def figures(self) -> Figures:
        self._until(lambda: self._rig.healed and not self._stale_devices())
        requests = [self._store.requests.get(number()) for number in self._accepted]
        self._store.database.check()
        self._store.ledger.check()
        self._count_rows()
        self._counts.update(
            lost_requests=requests.count(None),
            unended_requests=sum(request.state != "deployed" for request in requests if request),
            lost_receipts=sum(not self._is_kept(*issued) for issued in self._receipts.items()),
            unaudited_models=len((self._served | self._rig.installed) - self._audited()),
            stale_devices=self._stale_devices(),
            crashes=self._rig.crashes,
            mislaid_packets=self._rig.relay.mislaid,
            receipts=len(self._receipts),
        )
        self._counts.update(f"by {r.removal.method}" for r in requests if r and r.removal)
        return dict(self._counts)

    def _follow(self, number: Callable[[], int], subject: str | None = None) -> None:
        def request() -> Request | None:
            return self._store.requests.get(number())

        def has_reached(phase: str) -> bool:
            found, later = request(), _REMOVING[_REMOVING.index(phase) :]
            return found is not None and (found.ended or self._phase() in later)

        self._accepted.append(number)
        for phase in _REMOVING:
            self._until(partial(has_reached, phase))
            self._strike(phase, subject)
        self._until(
            lambda: (r := request()) and (r.receipt or r.state == "failed") and self._rig.healed
        )
        if (found := request()) and found.state == "failed":  # it is unmet, and says so
            self._counts["retried"] += 1
            self._until(lambda: self._operator.status().online >= len(self._staying))
            self._operator.retry(found.number, wait=False)
            self._until(lambda: self._store.requests[number()].ended)
        self._check_books()

    def _settle(self) -> None:
        """Until no fault is left, and the coordinator knows every device as it is."""
        store, classes = self._store, len(self._store.model.classes.names)
        rows = {n: self._devices[n].rows.counts(classes, training_only=True) for n in self._staying}

        def is_known(name: str) -> bool:
            member = store.members[name]
            return member.counts == rows[name] and not member.hindrance

        self._until(lambda: self._rig.healed and all(map(is_known, rows)))
        self._until(lambda: self._operator.status().online >= len(rows))
        self._remember_rows()

    def _remember_rows(self) -> None:
        classes = len(self._store.model.classes.names)
        for name in self._staying:
            self._past.setdefault(name, []).append(checks.snapshot(self._devices[name], classes))

    def _spring(self, phases: Mapping[str, str], is_over: Callable[[], object]) -> None:
        """Strike the first device that reaches each of these steps, whose traps are set."""
        rig, left = self._rig, dict(phases)
        while left:
            self._until(lambda: left.keys() & rig.trapped.copy() or is_over())
            if not (step := next((step for step in left if step in rig.trapped), None)):
                break
            self._strike(left.pop(step), rig.trapped[step], trapped=True)
            rig.open_trap(step)
        for step in left:
            rig.open_trap(step)

    def _set_traps(self, phases: Mapping[str, str]) -> Mapping[str, str]:
        for step in phases:
            self._rig.set_trap(step)
        return phases

    def _conclude(self, number: int) -> Run:
        """The gate may hold or reject a model on its merits, but no fault may fail a run."""
        self._until(lambda: self._store.runs[number].ended)
        run = self._store.runs[number]
        self._counts.update(["runs", f"runs_{run.state}"])
        self._counts["failed_runs"] += run.state not in ("published", "held", "rejected")
        if run.state == "held":
            traps = self._set_traps({INSTALL: "switching"} if run.switch_to else {})
            self._operator.promote()
            self._spring(traps, lambda: False)
        self._check_books()
        return self._store.runs[number]

    def _check_books(self) -> None:
        store, counts = self._store, self._counts
        gone = [m for m in store.members.values() if m.name not in self._staying]
        owners = set(map(device_of_source, store.ledger.lineage)) if self._is_forest() else set()
        scored = {n for r in store.releases.values() for n in store.scores[r.entry.version]}
        counts["kept_traces"] += sum(m.pseudonym in owners or m.name in scored for m in gone)
        if self._is_forest():
            self._remember_rows()
            counts["miscounted_statistics"] += checks.miscounted_statistics(store, self._past)

    def _is_forest(self) -> bool:
        return family_of(self._store.network).books == "statistics"

    def _filed(self, withdrawal: str) -> int:
        return next(
            (r.number for r in self._store.requests.values() if r.withdrawal == withdrawal), 0
        )

    def _phase(self) -> str:
        for request in self._store.waiting_requests():
            if request.removal or request.state in _REMOVING:
                return "shipping" if request.removal else request.state
        if self._rig.command and self._rig.command.running.poll() is None:
            return "joining" if self._is_joining else "adding"
        return "training" if self._store.runs.unfinished() else "idle"

    def _strike(self, phase: str, device: str | None = None, *, trapped: bool = False) -> None:
        """The coordinator is held still meanwhile, since an audit is over in moments."""
        fault, serving = self._order(phase), self._rig.coordinator.running
        serving.send_signal(signal.SIGSTOP)
        try:
            self._counts.update(["faults", f"{fault}/{phase if trapped else self._phase()}"])
            self._rig.inject(fault, device or self._random.choice(self._staying))
        finally:
            serving.send_signal(signal.SIGCONT)

    def _until(self, condition: Callable[[], object]) -> None:
        """Or until patience runs out: what is then missing is counted at the end."""
        deadline, next_look = time.monotonic() + _TIMEOUT_SECONDS, 0.0
        while not condition() and (moment := time.monotonic()) < deadline:
            if moment > next_look:
                next_look = moment + 0.2
                self._rig.tend()
                self._look()
            time.sleep(0.02)
        self._look()

    def _look(self) -> None:
        for request in self._store.requests.values():
            if request.state == "deployed":
                self._receipts.setdefault(request.number, request.receipt)
        file = (self._store.folder / MODEL_FILE).read_bytes()
        self._served.add(Model.from_bytes(file, self._store.key).digest)

    def _entries(self) -> dict[str, Floats]:
        store = self._store
        return {
            name: to_float(
                store.ledger.take_out(store.ledger.draft(), store.members[name].pseudonym)
            )
            for name in self._devices
        }

    def _stale_devices(self) -> int:
        newest, stale = self._store.model.digest, 0
        for name, device in self._devices.items():
            held, wanted = device.model(), newest if name in self._staying else None
            owed = self._store.members[name].requests
            stale += (held and held.digest) != wanted or not all(
                receipt_path(device.folder, number).exists() for number in owed
            )
        return stale

    def _count_rows(self) -> None:
        for name, device in self._devices.items():
            found = {
                (key, label)
                for index, label in enumerate(self._store.model.classes.names)
                for page, _ in device.rows.pages(index)
                for key in _keys(page)
            }
            wanted = set(zip(_keys(self._held[name]), self._held[name].labels, strict=True))
            self._counts["lost_rows"] += len(wanted - found)
            self._counts["kept_rows"] += device.rows.distinct() - len(wanted & found)

    def _is_kept(self, number: int, issued: bytes) -> bool:
        request = self._store.requests[number]
        folders = [
            device.folder for name, device in self._devices.items() if name in request.subjects
        ]
        folders.append(self._store.folder)
        with suppress(OSError, RescindError):
            receipt.verify(issued, self._store.key)
            return all(receipt_path(folder, number).read_bytes() == issued for folder in folders)
        return False

    def _audited(self) -> set[str]:
        """The model that it began with, and those of runs and receipts that passed their checks."""
        runs = {f"training run {r.number}" for r in self._store.runs.values() if r.released}
        releases = self._store.releases.values()
        digests = {r.entry.digest for r in releases if r.cause.partition(",")[0] in runs}
        files = (self._store.folder / "receipts").glob("*.json")  # the interim ones too
        for removal in (receipt.verify(file.read_bytes(), self._store.key) for file in files):
            required = [check.verdict for check in removal.checks if check.required]
            if required and set(required) <= {"passed", "inconclusive"}:
                digests.add(removal.after.digest)
        return digests | {self._first_model}


def _has_model(folder: Path) -> bool:
    if not (folder / DATABASE).exists():
        return False
    with closing((device := DeviceStore(folder)).database):
        return device.model() is not None


def _keys(flows: Flows) -> list[tuple[object, ...]]:
    rows = zip(flows.numbers.tolist(), flows.words.tolist(), strict=True)
    return [(*numbers, *words) for numbers, words in rows]
