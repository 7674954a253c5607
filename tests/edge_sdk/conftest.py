import gc
import shutil
import signal
import sys
import tarfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.simulator import Simulator
from coordinator.data.dataset import without_rows, write_flows
from edge_sdk import Device, cli
from tests.sensors import connections, read_log
from tests.support import DATASET


@pytest.fixture
def folder(templates, tmp_path):
    """A trained device's folder, without a coordinator."""
    return shutil.copytree(templates / "trained/devices/d0", tmp_path / "d0")


@pytest.fixture
def released(tmp_path):
    """The folders of a fleet as 0.1.0 stored them."""
    for path in (Path(__file__).parents[1] / "releases").glob("0.1.0-*.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path / "released", filter="tar")
    return tmp_path / "released/network"


@pytest.fixture
def device(folder):
    return Device(folder)


@pytest.fixture
def csv(tmp_path):
    """csv(flows, change) writes a file, and passes its text through `change`."""

    def write(flows, change=str):
        path = write_flows(tmp_path / "flows.csv", DATASET.schema, flows)
        path.write_text(change(path.read_text()))
        return path

    return write


@pytest.fixture
def edge(monkeypatch, capsys):
    """edge("status", ...) runs `rescind-edge` in this process."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["rescind-edge", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=ended.value.code, out=out, err=err)

    monkeypatch.delenv("RESCIND_EDGE_DIR", raising=False)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    gc.unfreeze()
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture(scope="session")
def _sensor_fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("sensors")
    dataset = without_rows(["Scan", "Flood"])
    with closing(Simulator.create(root / "all", dataset, seed=1, model="forest")) as fleet:
        taught = connections(900, "Benign", "Scan", "Flood")
        fleet.join("teacher", read_log(root / "taught.log", taught))
        fleet.join("site", read_log(root / "quiet.log", connections(1500, "Benign", first=1000)))
        fleet.join("new", dataset.flows)
        fleet.settle()
        assert fleet.train().state == "published"
    return fleet.folder


@pytest.fixture
def sensors(_sensor_fleet, tmp_path):
    """A forest that knows scans and floods. Its `site` has a baseline, and `new` has no rows."""
    with closing(Simulator.copy_of(_sensor_fleet, tmp_path / "sensors", seed=1)) as fleet:
        yield fleet


@pytest.fixture
def site(sensors):
    return Device(sensors.devices["site"].folder)
