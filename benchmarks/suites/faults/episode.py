"""Add rows, train and remove, while a fault strikes in each phase. Then count what went wrong."""

import random
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from benchmarks.processes import Process, python
from benchmarks.suites.faults.accounting import miscounted
from benchmarks.suites.faults.rig import Rig
from benchmarks.workspace import Figures
from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.store.folder import Store
from coordinator.store.ledger import to_float
from coordinator.store.records import Request
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.storage.layout import MODEL_FILE, receipt_path
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Floats
from protocol.errors import RescindError
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.receipts import receipt

PHASES = ("adding", "training", "unlearning", "auditing", "shipping")
_PATIENCE = 600.0


class Episode:
    def __init__(
        self, rig: Rig, held: Mapping[str, Flows], spare: Flows, seed: int, order: Iterator[str]
    ) -> None:
        self._rig, self._spare, self._random = rig, spare, random.Random(seed)
        self._store, self._operator = Store(rig.folder / "fleet"), Coordinator(rig.folder / "fleet")
        self._devices = {name: DeviceStore(rig.folder / "devices" / name) for name in held}
        self._held = dict(held)  # what each device should hold
        self._staying = self._random.sample(sorted(held), len(held))
        self._order, self._counts = order, Counter[str]()
        self._accepted: list[Callable[[], int]] = []  # each gives its request's number, or 0
        self._receipts: dict[int, bytes] = {}
        self._served, self._first_model = set[str](), self._store.model.digest
        self._until(lambda: self._operator.status().online == len(held))

    def play(self) -> None:
        for part in np.array_split(np.arange(len(self._spare)), 4):
            self.add(self._spare[part])
        self.train(rounds=16, faults=4)
        self.withdraw(whole=False)
        self.forget_class()
        self.withdraw(whole=True)
        self.forget_device()

    def add(self, flows: Flows) -> None:
        name, schema = self._random.choice(self._staying), self._store.model.encoder.schema
        device, file = self._devices[name], self._rig.folder / "more.csv"
        before, _ = device.rows.total(), write_flows(file, schema, flows)
        adding = self._rig.adding = Process(python("edge_sdk", "add", file, "--dir", device.folder))
        moment = time.monotonic() + self._random.uniform(0.1, 0.8)
        self._until(lambda: time.monotonic() > moment or adding.running.poll() is not None)
        self._strike(name)
        self._until(lambda: adding.running.poll() is not None and self._rig.healed)
        self._rig.adding = None
        # One that was killed may have stored all of the file, but never a part.
        if adding.running.returncode == 0 or device.rows.total() > before:
            self._held[name] = Flows.concatenate([self._held[name], flows])

    def train(self, rounds: int, faults: int) -> None:
        store, classes = self._store, len(self._store.model.classes.names)
        rows = {n: d.rows.counts(classes, training_only=True) for n, d in self._devices.items()}
        self._until(lambda: all(store.members[name].counts == rows[name] for name in rows))
        before, sent = self._entries(), len(self._rig.sent)
        number = self._operator.train(rounds=rounds, wait=False).number

        def has_done(rounds: int) -> bool:
            run = store.runs[number]
            return run.ended or len(run.curve) >= rounds

        for done in range(faults):
            self._until(partial(has_done, rounds * done // faults + 1))
            self._strike()
        self._until(lambda: store.runs[number].ended)
        published = store.runs[number].state == "published"
        self._counts.update({"runs": 1, "runs_published": published})
        self._counts["miscounted_updates"] += miscounted(
            {name: entry - before[name] for name, entry in self._entries().items()},
            self._rig.sent[sent:],
            {name: sum(counts) for name, counts in rows.items()},
            sum(store.own_rows["seed"].copies),
            rounds * published,
        )

    def withdraw(self, *, whole: bool) -> None:
        name = self._staying.pop() if whole else self._staying[0]
        device, rows = self._devices[name], self._held[name]
        if whole:
            asked = withdrawing.withdraw_device(device)
        else:
            rows = rows[:200]
            asked = withdrawing.withdraw_rows(device, [Batch("", rows, list(range(len(rows))))])
        gone = set(_keys(rows))
        self._held[name] = self._held[name][
            np.array([k not in gone for k in _keys(self._held[name])])
        ]
        self._follow(lambda: self._filed(asked), name)

    def forget_device(self) -> None:
        name = self._staying.pop()
        number = self._operator.forget(devices=[name], wait=False).number
        self._held[name] = self._held[name][:0]
        self._follow(lambda: number)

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
            unended_requests=sum(not request.receipt for request in requests if request),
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
            found, later = request(), PHASES[PHASES.index(phase) :]
            return found is not None and (found.ended or self._phase() in later)

        self._accepted.append(number)
        for phase in PHASES[2:]:
            self._until(partial(has_reached, phase))
            self._strike(subject)
        self._until(lambda: (found := request()) and found.ended and self._rig.healed)
        if (found := request()) and found.state == "failed":  # it is unmet, and says so
            self._counts["retried"] += 1
            self._until(lambda: self._operator.status().online >= len(self._staying))
            self._operator.retry(found.number, wait=False)
            self._until(lambda: self._store.requests[number()].ended)

    def _filed(self, withdrawal: str) -> int:
        return next(
            (r.number for r in self._store.requests.values() if r.withdrawal == withdrawal), 0
        )

    def _phase(self) -> str:
        for request in self._store.waiting_requests():
            if request.removal or request.state in PHASES:
                return "shipping" if request.removal else request.state
        if self._rig.adding and self._rig.adding.running.poll() is None:
            return "adding"
        return "training" if self._store.runs.unfinished() else "idle"

    def _strike(self, device: str | None = None) -> None:
        """The coordinator is held still meanwhile, since an audit is over in moments."""
        fault, serving = next(self._order), self._rig.coordinator.running
        serving.send_signal(signal.SIGSTOP)
        try:
            self._counts.update(["faults", f"{fault}/{self._phase()}"])
            self._rig.inject(fault, device or self._random.choice(self._staying))
        finally:
            serving.send_signal(signal.SIGCONT)

    def _until(self, condition: Callable[[], object]) -> None:
        """Or until patience runs out: what is then missing is counted at the end."""
        deadline, next_look = time.monotonic() + _PATIENCE, 0.0
        while not condition() and (moment := time.monotonic()) < deadline:
            if moment > next_look:
                next_look = moment + 0.2
                self._rig.tend()
                self._look()
            time.sleep(0.01)
        self._look()

    def _look(self) -> None:
        for request in self._store.requests.values():
            if request.receipt:
                self._receipts.setdefault(request.number, request.receipt)
        file = (self._store.folder / MODEL_FILE).read_bytes()
        self._served.add(Model.from_bytes(file, self._store.identity.public.signing).digest)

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
            receipt.verify(issued, self._store.identity.public.signing)
            return all(receipt_path(folder, number).read_bytes() == issued for folder in folders)
        return False

    def _audited(self) -> set[str]:
        """The model that it began with, and those of runs and receipts that passed their checks."""
        runs = {f"training run {r.number}" for r in self._store.runs.values() if r.released}
        digests = {r.entry.digest for r in self._store.releases.values() if r.cause in runs}
        for removal in (r.removal for r in self._store.requests.values() if r.removal):
            required = [check.verdict for check in removal.checks if check.required]
            if required and set(required) <= {"passed", "inconclusive"}:
                digests.add(removal.after.digest)
        return digests | {self._first_model}


def _keys(flows: Flows) -> list[tuple[object, ...]]:
    rows = zip(flows.numbers.tolist(), flows.words.tolist(), strict=True)
    return [(*numbers, *words) for numbers, words in rows]
