"""A forest of sensors behind a real `rescind serve --http`."""

import re
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import httpx

from benchmarks.processes import mosquitto
from coordinator import Coordinator
from coordinator.fleet.embedded_broker import free_address
from edge_sdk import Device
from tests.e2e.conftest import MOSQUITTO
from tests.e2e.processes import Shell, serve, until
from tests.sensors import connections, write_log
from tests.support import new_token, require

HONEST = {
    "shop": [("Benign", "Benign", 200), ("Scan", "Scan", 30), ("Flood", "Flood", 30)],
    "office": [("Benign", "Benign", 200)],
}


class Served:
    def __init__(self, folder, stack, options, with_mosquitto):
        self.folder, self._stack = folder, stack
        self.shell = stack.enter_context(closing(Shell(folder)))
        self.agents = {}
        broker = free_address().replace("mqtt:", "mqtts:") if with_mosquitto else "embedded"
        self.local = Coordinator.create(folder / "fleet", classes=["Scan", "Flood"], broker=broker)
        if with_mosquitto:
            require(Path(MOSQUITTO).exists(), "mosquitto")
            stack.enter_context(closing(mosquitto(folder / "fleet/broker/mosquitto.conf", broker)))
        self.tokens = {role: self.token(role, role) for role in ("viewer", "operator")}
        self.start(f"--http 127.0.0.1:0 {options}")

    def start(self, options):
        self.process = serve(self.shell, options)
        (self.url,) = re.findall(r"https?://[\d.:]+", self.shell.output(self.process))

    def token(self, name, role, *groups):
        return new_token(self.folder / "fleet", name, role, *groups)

    def client(self, token=None, **settings):
        """`token` is a role, or the token itself."""
        headers = {"Authorization": f"Bearer {self.tokens.get(token, token)}"} if token else {}
        return self._stack.enter_context(
            httpx.Client(
                base_url=self.url, headers=headers, timeout=60, trust_env=False, **settings
            )
        )

    def line(self, command, token="operator"):
        return f"RESCIND_TOKEN={self.tokens.get(token, token)} rescind {command} --url {self.url}"

    def join(self, ticket, held):
        self._stack.enter_context(self._device(ticket, held))
        self._await_rows(ticket.stem)

    def run_agent(self, ticket, held):
        """Like `join`, in a process of its own."""
        self._device(ticket, held)
        self.start_agent(ticket.stem)
        self._await_rows(ticket.stem)

    def start_agent(self, name):
        """It follows `NAME.log`."""
        if not (log := self.folder / f"{name}.log").exists():
            write_log(log, connections(5, "Benign"))
        options = f"--dir {name} --follow {name}.log --output {name}.findings"
        self.agents[name] = self.shell.start(f"rescind-edge run {options}")
        until(lambda: self.device(name).online, f"{name} to be online")

    def device(self, name):
        return next(each for each in self.local.devices() if each.name == name)

    def _device(self, ticket, held):
        device = Device.join(ticket, self.folder / ticket.stem)
        for kind, label, rows in held:
            device.add(write_log(self.folder / "rows.log", connections(rows, kind)), label=label)
        return device

    def _await_rows(self, name):
        until(lambda: any(d.rows for d in self.local.devices() if d.name == name), "rows")

    def populate(self, sites=HONEST):
        for ticket in self.local.enroll(*sites, into=self.folder):
            self.join(ticket, sites[ticket.stem])

    def stored(self):
        files = (self.folder / "fleet").rglob("*")
        return b"".join(file.read_bytes() for file in files if file.is_file())


@contextmanager
def served(folder, options="", with_mosquitto=False):
    with ExitStack() as stack:
        fleet = Served(folder, stack, options, with_mosquitto)
        yield fleet
        assert "Traceback" not in fleet.shell.logs()
