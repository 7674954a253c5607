"""Each page's time in a small fleet and in a large one, taken in turns."""

import itertools
import random
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

from msgspec.structs import replace

from benchmarks.simulator import Simulator
from benchmarks.suites.console.serving import console
from benchmarks.suites.sites.quality import trained
from benchmarks.workspace import Figures, Workspace
from coordinator.fleet import enrolment
from coordinator.server.auth import CALLS_A_SECOND
from coordinator.server.console.overview import Overview
from coordinator.status import site_reports
from coordinator.store.folder import Store

SIZES = (10, 1000)
PATHS = {
    "Fleet": "/",
    "Sites": "/sites",
    "A search": "/sites?name=device",
    "A site": "/sites/device-1",
    "Models": "/models",
    "Investigate": "/investigate",
    "Requests": "/requests",
    "A request": "/requests/1",
    "Change log": "/changes",
}
COLUMNS = [*PATHS, "The overview"]

_REPEATS = 40


def times(space: Workspace) -> Figures:
    """In milliseconds. The overview is what the server works out in the background."""
    taken = defaultdict[str, list[float]](list)
    with ExitStack() as stack:
        clients = {}
        for size in SIZES:
            folder = stack.enter_context(space.scratch(eventful(space), f"scratch-{size}"))
            with closing((store := Store(folder / "fleet")).database):
                multiply(store, size)
                taken[f"{size} The overview"] = [_overview_seconds(store) for _ in range(5)]
            clients[size] = stack.enter_context(stack.enter_context(console(folder)).viewer())
        for _, (page, path), size in itertools.product(range(_REPEATS), PATHS.items(), SIZES):
            started = time.perf_counter()
            clients[size].get(path).raise_for_status()
            taken[f"{size} {page}"].append(time.perf_counter() - started)
            time.sleep(1 / CALLS_A_SECOND / len(SIZES))
    return {name: 1000 * statistics.median(seconds) for name, seconds in taken.items()}


def eventful(space: Workspace) -> Path:
    """A fleet with something on every page: a removal, and a held model."""

    def act(fleet: Simulator) -> None:
        fleet.forget(["device-0"])
        fleet.train(from_scratch=True, hold=True)

    return space.stage("eventful", trained(space), act)


def multiply(store: Store, size: int) -> None:
    """Enrol more devices, each with a real one's state, confirmations and scores."""
    database, entropy = store.database, random.Random(size).randbytes
    real = itertools.cycle([m for m in store.members.values() if m.state == "active"])
    with database.transaction():
        for number in range(len(store.members), size):
            name, original = f"device-{number}", next(real)
            enrolment.enroll(store, name, replace=False, entropy=entropy)
            new = store.members[name]
            store.members[name] = replace(
                original, name=name, pseudonym=new.pseudonym, canaries=new.canaries
            )
            database.execute(
                "INSERT INTO scores SELECT occasion, ?, record FROM scores WHERE site = ?",
                *(name, original.name),
            )
            database.execute(
                "INSERT INTO meta SELECT ?, record FROM meta WHERE key = ?",
                *(f"wipes/{name}", f"wipes/{original.name}"),
            )


def _overview_seconds(store: Store) -> float:
    started = time.thread_time()
    Overview.of(store, site_reports.evaluation(store))
    return time.thread_time() - started
