"""The size of the device install, and the memory of real commands and real agents."""

from contextlib import closing
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import edge_sdk
from benchmarks import board
from benchmarks.live import live
from benchmarks.processes import peak_memory
from benchmarks.workspace import Figures, Workspace
from coordinator.data.dataset import write_flows
from coordinator.demo.script import most_common_attack
from coordinator.store.records import Run
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DeviceStore
from protocol.model.encoder import Flows

SIZES = (100_000, 1_000_000)
_OWN_PACKAGES = ("protocol", "edge_sdk", "coordinator", "benchmarks")


def install() -> Figures:
    """Rescind without its extras and all that it requires, with the pip of a new environment."""
    waiting, names = ["rescind", "pip"], set[str]()
    while waiting:
        names.add(name := waiting.pop())
        needs = map(Requirement, distribution(name).requires or [])
        wanted = (n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""}))
        waiting += set(map(canonicalize_name, wanted)) - names
    files = {Path(str(file.locate())) for name in names for file in distribution(name).files or []}
    root = Path(edge_sdk.__file__).parents[1]  # an editable install does not list its own
    files.update(file for package in _OWN_PACKAGES for file in (root / package).rglob("*"))
    on_disk = sum(512 * file.stat().st_blocks for file in files if file.is_file())
    return {"packages": len(names), "mebibytes": on_disk / 2**20}


def long_files(space: Workspace, trained: Path) -> Figures:
    """`detect` and `add` as commands, start-up included, on real flows that are made distinct."""
    found, test = {}, space.split.test
    for size in SIZES:
        flows = Flows.concatenate([test] * (size // len(test) + 1))[:size]
        flows.numbers[:, 0] += range(size)
        with board.twin_of(next(trained.glob("devices/*"))) as (twin, model):
            file = write_flows(twin.folder / "flows.csv", model.encoder.schema, flows)
            for command in ("detect", "add"):
                spent = board.spend(board.CLI, command, file, "--dir", twin.folder)
                found[f"{command} {size:,} rows, MiB"] = spent.mebibytes
                found[f"{command} {size:,} rows, a second"] = size / spent.seconds
    return found


def agents(space: Workspace, origin: Path, *, withdraws: bool) -> Figures:
    """The highest peak among real agents over TLS, through training and the removal of a class."""
    with live(space, origin) as fleet:
        store = fleet.store
        store.runs[store.runs.next_number()] = Run(store.runs.next_number(), 2, from_scratch=False)
        fleet.settle()
        if withdraws:
            leaver = DeviceStore(fleet.folder / "devices" / space.attackers[1])
            with closing(leaver.database):
                withdrawing.withdraw_device(leaver)
            fleet.work_until(store.waiting_requests)
            fleet.settle()
        label = most_common_attack(space.dataset, space.split.coordinator)
        fleet.intake.forget_class(label, method="auto", strict=False)
        fleet.settle()
        return {"mebibytes": max(peak_memory(each.running.pid) for each in fleet.agents.values())}
