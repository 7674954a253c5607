"""A simulated fleet behind a real `rescind serve --http`, and a browser's calls to it."""

import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from benchmarks import processes
from benchmarks.processes import Process, python
from benchmarks.simulator import reconfigure
from coordinator.fleet.embedded_broker import free_address
from coordinator.fleet.pki.broker_files import CONFIGURATION, FOLDER
from coordinator.store.folder import Store
from coordinator.store.tokens import Role


@dataclass(frozen=True)
class Console:
    folder: Path  # of the fleet
    url: str
    service_pid: int

    @contextmanager
    def signed_in(self, role: Role) -> Iterator[httpx.Client]:
        """With a token of its own."""
        token = Store(self.folder).tokens.add(secrets.token_hex(4), role)
        with httpx.Client(base_url=self.url, trust_env=False, timeout=60) as client:
            client.post("/sign-in", data={"token": token})
            yield client


@contextmanager
def console(folder: Path) -> Iterator[Console]:
    fleet, broker = folder / "fleet", free_address().replace("mqtt:", "mqtts:")
    reconfigure(folder, broker=broker)
    with ExitStack() as stack:
        stack.enter_context(closing(processes.mosquitto(fleet / FOLDER / CONFIGURATION, broker)))
        service = Process(python("coordinator", "serve", "--dir", fleet, "--http", "127.0.0.1:0"))
        stack.callback(service.stop)
        processes.until(lambda: any(b"Serving" in line for line in service.log), "`serve`", 120)
        (url,) = re.findall(r"http://[\d.:]+", b"".join(service.log).decode())
        yield Console(fleet, url, service.running.pid)
