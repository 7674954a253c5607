"""A forest of sensors behind a real `rescind serve --http`."""

import re
from contextlib import ExitStack, closing, contextmanager

import httpx

from coordinator import Coordinator
from edge_sdk import Device
from tests.e2e.processes import Shell, serve, until
from tests.sensors import connections, write_log
from tests.support import new_token

HONEST = {
    "shop": [("Benign", "Benign", 200), ("Scan", "Scan", 30), ("Flood", "Flood", 30)],
    "office": [("Benign", "Benign", 200)],
}


class Served:
    def __init__(self, folder, stack, options):
        self.folder, self._stack = folder, stack
        self.shell = stack.enter_context(closing(Shell(folder)))
        self.local = Coordinator.create(
            folder / "fleet", classes=["Scan", "Flood"], broker="embedded"
        )
        self.tokens = {role: self.token(role, role) for role in ("viewer", "operator")}
        self.start(f"--http 127.0.0.1:0 {options}")

    def start(self, options):
        self.process = serve(self.shell, options)
        (self.url,) = re.findall(r"https?://[\d.:]+", self.shell.output(self.process))

    def token(self, name, role):
        return new_token(self.folder / "fleet", name, role)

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
        self.shell.start(f"rescind-edge run --dir {ticket.stem}")
        self._await_rows(ticket.stem)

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
def served(folder, options=""):
    with ExitStack() as stack:
        fleet = Served(folder, stack, options)
        yield fleet
        assert "Traceback" not in fleet.shell.logs()
