"""An earlier release's `rescind-edge`, run from the sources that are kept here."""

import json
import shlex
import sys
import tarfile
from pathlib import Path

from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from edge_sdk import Device
from tests.e2e.processes import until
from tests.support import DATASET

HERE = Path(__file__).parent
RELEASES = ["0.1.0", "0.2.0"]

# Python looks beside a script first, so the kept packages hide today's.
_SCRIPT = """
import pathlib, edge_sdk.cli, protocol

homes = {pathlib.Path(each.__file__).parents[1] for each in (edge_sdk, protocol)}
assert homes == {pathlib.Path(__file__).resolve().parent}, f"not the kept release: {homes}"
edge_sdk.cli.main()
"""


def install(release, folder):
    """The command line that starts its `rescind-edge`."""
    with tarfile.open(HERE / f"sources-{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    (folder / "rescind-edge").write_text(_SCRIPT)
    return shlex.join([sys.executable, str(folder / "rescind-edge")])


def holds(new, old):
    """Whether `new` says all that `old` said. It may say more."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], item) for key, item in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def shown(folder):
    """What a kept fleet and one of its devices say of themselves."""
    operator, device = Coordinator(folder / "fleet"), Device(folder / "devices/d3")
    return {
        "devices": operator.devices(),
        "requests": [(request.state, request.removal) for request in operator.requests()],
        "models": operator.models(),
        "rows": device.status().rows,
        "classes": [detection.label for detection in device.detect(folder / "flows.csv")],
    }


class OldDevice:
    """A gateway that was never upgraded. It joins `fleet`, a `Coordinator` that is serving."""

    def __init__(self, shell, program, fleet, name):
        self.name, self._shell, self._program, self._fleet = name, shell, program, fleet
        (ticket,) = fleet.enroll(name, into=shell.folder)
        self.run(f"join {ticket}")

    def run(self, arguments, status=0):
        return self._shell.run(self._line(arguments), status)

    def json(self, arguments):
        return self._shell.json(self._line(arguments))

    def add(self, flows):
        self.run(f"add {self._file(flows)}")

    def start(self):
        """Its agent's process, once the coordinator has heard of its rows."""
        agent = self._shell.start(self._line("run"))
        self._until(lambda seen: seen.online and seen.rows, "say hello")
        return agent

    def await_model(self):
        version = self._fleet.status().model.version
        self._until(lambda seen: seen.model == version, f"take model {version}")

    def detect(self, flows):
        """The class of each flow."""
        lines = self.run(f"detect {self._file(flows)} --all").stdout.splitlines()
        return [json.loads(line)["class"] for line in lines]

    def withdraw(self, flows=None):
        """The receipt, as its own `verify` reads it."""
        rows = "" if flows is None else f"--rows {self._file(flows)}"
        receipt = self.json(f"withdraw --yes {rows}")["receipt"]
        return self.json(f"verify {receipt}")

    def seen(self):
        """The coordinator's report on it."""
        return next(each for each in self._fleet.devices() if each.name == self.name)

    def _until(self, condition, what):
        until(lambda: condition(self.seen()), f"{self.name} to {what}")

    def _line(self, arguments):
        return f"{self._program} {arguments} --dir {self.name}"

    def _file(self, flows):
        return write_flows(self._shell.folder / f"{self.name}.csv", DATASET.schema, flows)
