import gc
import shutil
import signal
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from coordinator.data.dataset import write_flows
from edge_sdk import Device, cli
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
