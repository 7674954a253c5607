"""`scale`: fleets of up to 10,000 stand-ins, whose training is a cheap step."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import processes
from benchmarks.processes import Process, python
from benchmarks.results import Target, Trial, arms_table, paired, target, values
from benchmarks.simulator import Simulator, reconfigure
from benchmarks.standin import StandIn
from benchmarks.workspace import Figures, Workspace
from coordinator import Coordinator
from coordinator.demo.datasets import UNSW_NB15
from coordinator.fleet.embedded_broker import free_address
from coordinator.fleet.pki.broker_files import CONFIGURATION, FOLDER
from coordinator.store.folder import Store
from edge_sdk import verify
from edge_sdk.common.storage.layout import KEY_FILE
from protocol.errors import RescindError
from protocol.wire.ticket import Ticket

DATA = (UNSW_NB15,)
SEEDS = (1,)

_SIZES = {"MQTT": (100, 1000), "memory": (1000, 10_000)}
_ROUNDS, _TOGETHER = 5, 100
_PER_PROCESS = 200  # paho stops at 1,024 descriptors, and a link takes four


@dataclass(frozen=True)
class _Crowd:
    coordinator_pid: int
    until: Callable[[Callable[[], object]], None]
    withdraw: Callable[[str], None]


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    return [space]


def measure(space: Workspace) -> dict[str, Figures]:
    return {
        _arm(link, size): space.figures(_arm(link, size), partial(play, space, link, size))
        for link, sizes in _SIZES.items()
        for size in sizes
    }


def play(space: Workspace, link: str, size: int, together: int = _TOGETHER) -> Figures:
    with space.scratch(space.founded()) as folder:
        if link == "MQTT":
            reconfigure(folder, broker=free_address().replace("mqtt:", "mqtts:"))
        operator, store = Coordinator(folder / "fleet"), Store(folder / "fleet")
        tickets = operator.enroll(*(f"d{number}" for number in range(size)), into=folder)
        with (_over_mqtt if link == "MQTT" else _in_memory)(store, tickets) as crowd:
            figures = _work(operator, store, crowd)
            if size > together:
                figures |= _many_requests(operator, store, crowd, together)
            return figures | {"mebibytes": processes.peak_memory(crowd.coordinator_pid)}


def _work(operator: Coordinator, store: Store, crowd: _Crowd) -> Figures:
    """Each part ends when every device has confirmed its model."""

    def timed(is_done: Callable[[], object]) -> float:
        started = time.perf_counter()
        crowd.until(is_done)
        crowd.until(lambda: not operator.status().unconfirmed)
        return time.perf_counter() - started

    joining = timed(lambda: all(member.model for member in store.members.values()))
    run = operator.train(rounds=_ROUNDS, wait=False).number
    training = timed(lambda: store.runs[run].ended)
    request = operator.forget(devices=_trained_first(store)[:1], wait=False).number
    removal = timed(lambda: store.requests[request].ended)
    if store.runs[run].state != "published" or not store.requests[request].receipt:
        raise RescindError(f"the work failed: {store.runs[run].note}")
    parts = {"joining": joining, "training": training, "removal": removal}
    return parts | {"seconds": sum(parts.values())}


def _many_requests(operator: Coordinator, store: Store, crowd: _Crowd, count: int) -> Figures:
    """Half of them come from the devices, and half from the operator."""
    names, started = _trained_first(store)[:count], time.perf_counter()
    for name in names[::2]:
        crowd.withdraw(name)
    for name in names[1::2]:
        operator.forget(devices=[name], wait=False)
    crowd.until(lambda: len(store.requests) > count and not store.waiting_requests())
    seconds = time.perf_counter() - started
    receipts = [request.receipt for request in operator.requests()[1:] if request.receipt]
    verified = [verify(receipt, store.folder / KEY_FILE) for receipt in receipts]
    return {"receipts": len(verified), "requests_seconds": seconds}


def _trained_first(store: Store) -> list[str]:
    booked = set(store.ledger.owners())
    active = (member for member in store.members.values() if member.state == "active")
    return [member.name for member in sorted(active, key=lambda m: m.pseudonym not in booked)]


@contextmanager
def _over_mqtt(store: Store, tickets: list[Path]) -> Iterator[_Crowd]:
    with ExitStack() as stack:
        configuration = store.folder / FOLDER / CONFIGURATION
        stack.enter_context(closing(processes.mosquitto(configuration, store.config.fleet.broker)))
        serving = Process(python("coordinator", "serve", "--dir", store.folder))
        stack.enter_context(closing(serving))
        processes.until(lambda: any(b"Serving" in line for line in serving.log), "`serve`", 120)
        command = python("benchmarks.standin", str(store.model.graphs.parameters))
        hosts = [
            stack.enter_context(closing(Process(command + tickets[at : at + _PER_PROCESS])))
            for at in range(0, len(tickets), _PER_PROCESS)
        ]

        def withdraw(name: str) -> None:
            for host in hosts:
                host.tell(name)

        yield _Crowd(serving.running.pid, partial(processes.until, what="the fleet"), withdraw)


@contextmanager
def _in_memory(store: Store, tickets: list[Path]) -> Iterator[_Crowd]:
    """All in this process, so its time and its memory include the stand-ins'."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    with closing(Simulator(store.folder.parent, seed=1)) as fleet:
        devices = {}
        for ticket in (Ticket.from_bytes(path.read_bytes()) for path in tickets):
            link = fleet.broker.connect(ticket.fleet.topics.inbox(ticket.device))
            devices[ticket.device] = StandIn(ticket, link, store.model.graphs.parameters)
            link.actor = devices[ticket.device].step

        def until(is_done: Callable[[], object]) -> None:
            while not is_done():
                fleet.settle()

        def withdraw(name: str) -> None:
            devices[name].wants_to_leave = True

        yield _Crowd(os.getpid(), until, withdraw)


def _arm(link: str, size: int) -> str:
    return f"{size:,} devices, {link}"


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for link, sizes in _SIZES.items():
        small, large = (_arm(link, size) for size in sizes)
        ratio = paired(trials, large, small, "seconds", lambda ours, theirs: ours / theirs)
        found += [
            target(f"{large}: time over that of a tenth as many", ratio, "<=", 12),
            target(f"{large}: coordinator's MiB", values(trials, large, "mebibytes"), "<", 2048),
            target(
                f"{large}: receipts for {_TOGETHER} requests at once",
                values(trials, large, "receipts"),
                ">=",
                _TOGETHER,
            ),
        ]
    return found


def describe(trials: list[Trial], out: Path) -> str:
    columns = {
        "joining": "Joining, s",
        "training": f"{_ROUNDS} rounds, s",
        "removal": "A removal, s",
        "requests_seconds": f"{_TOGETHER} requests, s",
        "mebibytes": "Peak MiB",
    }
    note = "Wall time. The devices are stand-ins whose training is a cheap step: random noise.\n\n"
    return note + arms_table(trials, trials[0].arms, columns)
