"""Each page's time in a small fleet and in a large one, taken in turns."""

import itertools
import random
import re
import statistics
import time
from collections import defaultdict
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
from msgspec.structs import replace

from benchmarks.simulator import Simulator
from benchmarks.suites.console.serving import console
from benchmarks.suites.sites.quality import trained
from benchmarks.workspace import Figures, Workspace
from coordinator.fleet import enrolment
from coordinator.server.auth import CALLS_A_SECOND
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
COLUMNS = [*PATHS, AFTER_A_CHANGE := "A change"]

_REPEATS, _CHANGES = 40, 6


def times(space: Workspace) -> Figures:
    """In milliseconds. The page after a change waits for the server's pass over all devices."""
    taken = defaultdict[str, list[float]](list)
    with ExitStack() as stack:
        clients = {}
        for size in SIZES:
            folder = stack.enter_context(space.scratch(eventful(space), f"scratch-{size}"))
            with closing((store := Store(folder / "fleet")).database):
                multiply(store, size)
            clients[size] = stack.enter_context(
                stack.enter_context(console(folder)).signed_in("operator")
            )
        for _, (page, path), size in itertools.product(range(_REPEATS), PATHS.items(), SIZES):
            started = time.perf_counter()
            clients[size].get(path).raise_for_status()
            taken[f"{size} {page}"].append(time.perf_counter() - started)
            time.sleep(1 / CALLS_A_SECOND / len(SIZES))
        for number, size in itertools.product(range(_CHANGES), SIZES):
            taken[f"{size} {AFTER_A_CHANGE}"].append(_after_a_change(clients[size], number))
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


def _after_a_change(client: httpx.Client, number: int) -> float:
    """From sending a form until its next page has come."""
    proof = re.findall(r'name="proof" value="([^"]+)"', client.get("/sites/device-1").text)[0]
    form, started = {"proof": proof, "group": f"group-{number}"}, time.perf_counter()
    client.post("/sites/device-1/group", data=form, follow_redirects=True).raise_for_status()
    return time.perf_counter() - started
