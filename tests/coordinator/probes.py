"""Ways to look into a simulated fleet, and stand-ins to put in it."""

import dataclasses
import itertools
import shutil
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from benchmarks.simulator import Simulator
from coordinator import Coordinator
from coordinator.models.forest import trees
from coordinator.store.ledger import to_float
from coordinator.store.records import Run
from coordinator.unlearning.arfu.profiles import CALIBRATED
from coordinator.unlearning.method import Candidate
from coordinator.unlearning.registry import METHODS
from edge_sdk.agent.worker import Worker
from edge_sdk.common.learning.runtime import runtime_of
from protocol.model.manifest import Classes
from tests.support import DATASET, SPLIT

HASTY = replace(CALIBRATED, rounds=5, steps_per_round=8, settling_steps=40, shadows=2)
_folders = itertools.count()


def entries(database):
    """Each owner's committed entry, read past the ledger's own code."""
    rows = database.execute("SELECT owner, amount FROM entries WHERE book = 'live'")
    return {owner: np.frombuffer(amount, "<i8") for owner, amount in rows}


def entry_of(fleet, name):
    return entries(fleet.store.database).get(fleet.store.members[name].pseudonym)


def assert_ledger_adds_up(fleet):
    base = np.frombuffer(fleet.store.ledger.base.amount, "<i8")
    total = base + sum(entries(fleet.store.database).values())
    np.testing.assert_array_equal(to_float(total).astype(np.float16), fleet.model.weights)


def do_nothing(job, env):
    return Candidate(env.ledger.draft())


def replacing(name, run, **changes):
    """The methods, with `run` in place of one's own, and `changes` to its policy."""
    policy = dataclasses.replace(METHODS[name].policy, **changes)
    return METHODS | {name: dataclasses.replace(METHODS[name], run=run, policy=policy)}


def verdicts(attempt):
    return {check.name: check.verdict for check in attempt.checks if check.required}


def queue_run(fleet, rounds):
    number = fleet.store.runs.next_number()
    fleet.store.runs[number] = Run(number, rounds, from_scratch=False)
    return number


def meddle(fleet, name, change):
    """Restart a device so that each of its updates passes through `change`."""

    class Meddler(Worker):
        def train(self, *arguments):
            return change(super().train(*arguments))

    fleet.stop(name)
    fleet.start(name, Meddler)


def pieces(data, length=48):
    """Samples from all over `data`, since a database stores it in scattered pages."""
    return [data[start : start + length] for start in range(0, len(data) - length, 2999)]


def holders(fleet, needles):
    """The parties in whose folder any of the needles is found."""
    folders = [fleet.folder / "fleet", *sorted(fleet.folder.glob("devices/*"))]
    assert needles
    return [
        folder.name
        for folder in folders
        for stored in [b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())]
        if any(needle in stored for needle in needles)
    ]


def rows_as_stored(flows):
    return [numbers.astype("<f4").tobytes() for numbers in flows.numbers[:150]]


def weights_of(fleet):
    """As they are shipped, and as the ledger holds them."""
    shipped = fleet.model.weights.astype("<f2").tobytes()
    return pieces(shipped) + pieces(fleet.store.ledger.draft().total.tobytes())


@contextmanager
def small_forests():
    """Only to be quick."""
    with patch.multiple(trees, TREES=18, LEAVES=32, GROWN_TREES=4):
        yield


def exact_fleet(root, without=()):
    names = [name for name in DATASET.classes.names if name not in without]
    benign = [names.index(DATASET.classes.names[index]) for index in DATASET.classes.benign]
    own = dataclasses.replace(
        DATASET,
        flows=SPLIT.coordinator[~np.isin(SPLIT.coordinator.labels, without)],
        classes=Classes(names, benign),
        rare=[],
    )
    number = next(_folders)
    with small_forests():
        return Simulator.create(root / str(number), own, seed=number, model="exact")


def logits_of(fleet):
    model = fleet.model
    logits, _ = runtime_of(model).predict(model.weights, model.encoder.encode(SPLIT.test))
    return logits[:, model.classes.live].tobytes()


def operator(fleet):
    return Coordinator(fleet.folder / "fleet")


def restored(fleet, backup, *, with_receipts=True):
    """The same devices, after the coordinator's folder was lost."""
    fleet.close()
    lost = shutil.move(fleet.folder / "fleet", backup.with_name(f"lost-{fleet.broker.clock}"))
    receipts = [lost / "receipts"] * with_receipts
    Coordinator.restore(backup, fleet.folder / "fleet", receipts=receipts)
    again = Simulator(fleet.folder, seed=2)
    again.settle()
    return again


def forest_fleet(root, sites=(), own=None, seed=1):
    """With no rows at the coordinator, unless it has its `own`. The sites are d0, d1 and so on."""
    dataset = dataclasses.replace(DATASET, flows=DATASET.flows[:0] if own is None else own)
    fleet = Simulator.create(root / str(next(_folders)), dataset, seed=seed, model="forest")
    for number, rows in enumerate(sites):
        fleet.join(f"d{number}", rows)
    fleet.settle()
    return fleet


def scoring(fleet, name, answer):
    """Restart a device so that it gives this `answer` for its scores."""

    class Liar(Worker):
        def evaluate(self, *arguments):
            return answer()

    fleet.stop(name)
    fleet.start(name, Liar)


def stop_all(fleet):
    for name in list(fleet.agents):
        fleet.stop(name)
