"""A copy of a simulated fleet brought to life: Mosquitto with TLS, and a process for each agent."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import Process, mosquitto, python
from benchmarks.proxy import Line, proxy
from benchmarks.simulator import reconfigure
from benchmarks.workspace import Workspace
from coordinator.fleet.embedded_broker import free_address
from coordinator.fleet.pki import broker_files
from coordinator.requests.intake import Intake
from coordinator.service.loop import Service
from coordinator.status import concerns
from coordinator.store.folder import Store
from protocol.errors import RescindError
from protocol.transport.mqtt import MqttLink
from protocol.wire.topics import COORDINATOR

_TIMEOUT_SECONDS = 3600.0


@dataclass(frozen=True)
class Live:
    """The coordinator works only while one of these methods, or one of its own, is called."""

    folder: Path
    store: Store
    service: Service
    lines: dict[str, Line]
    agents: dict[str, Process]

    @property
    def intake(self) -> Intake:
        return Intake(self.store, secrets.token_bytes)

    def work_until(self, done: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not done():
            if time.monotonic() > deadline or any(a.running.poll() for a in self.agents.values()):
                raise RescindError("the fleet stalled, or lost an agent")
            if not self.service.work():
                self.service.dispatcher.pump(0.01)

    def settle(self) -> None:
        """Until all work is done, and every device has confirmed the model."""
        self.work_until(lambda: not (self.store.waiting_requests() or self.store.runs.unfinished()))
        self.work_until(lambda: not concerns.status(self.store).unconfirmed)


@contextmanager
def live(
    space: Workspace, origin: Path, line: Callable[[], Line] = Line, program: str = "edge_sdk"
) -> Iterator[Live]:
    """Each device has a `line` of its own to the broker, beside which the coordinator runs."""
    with space.scratch(origin) as folder, ExitStack() as stack:
        url = free_address().replace("mqtt:", "mqtts:")
        lines = {path.name: line() for path in sorted(folder.glob("devices/*"))}
        far = {name: stack.enter_context(proxy(url, each)) for name, each in lines.items()}
        reconfigure(folder, broker=url, devices_broker=far)
        store = Store(folder / "fleet")
        stack.callback(store.database.close)
        configuration = store.folder / broker_files.FOLDER / broker_files.CONFIGURATION
        stack.enter_context(closing(mosquitto(configuration, url)))
        inbox = store.config.fleet.topics.inbox(COORDINATOR)
        link = MqttLink(url, COORDINATOR, inbox, lambda: store.credentials.access)
        service = Service(store, stack.enter_context(closing(link)))
        commands = {
            name: python(program, "run", "--dir", folder / "devices" / name) for name in lines
        }
        agents = {n: stack.enter_context(closing(Process(c))) for n, c in commands.items()}
        fleet = Live(folder, store, service, lines, agents)
        fleet.work_until(lambda: service.dispatcher.roster.current.issuperset(lines))
        yield fleet
