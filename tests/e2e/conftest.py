import shutil
from contextlib import closing
from pathlib import Path

import pytest

from benchmarks.processes import listens
from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.fleet.embedded_broker import free_address
from protocol.transport.broker import Node
from tests.e2e.processes import Shell, until
from tests.support import DATASET, SPLIT, require

MOSQUITTO = shutil.which("mosquitto") or "/usr/sbin/mosquitto"


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as opened:
        yield opened


@pytest.fixture
def start_mosquitto(shell):
    require(Path(MOSQUITTO).exists(), "mosquitto")

    def start(configuration, url):
        process = shell.start(f"{MOSQUITTO} -c '{configuration}'")
        until(lambda: listens(url) or process.poll(), "the broker")
        assert process.poll() is None, shell.output(process)
        return process

    return start


@pytest.fixture
def found(tmp_path, monkeypatch):
    """found(broker, ...) creates `fleet`, with the model that is quickest to fit."""
    monkeypatch.chdir(tmp_path)
    write_flows(tmp_path / "own.csv", DATASET.schema, SPLIT.coordinator)
    return lambda broker, **choices: Coordinator.create(
        "fleet", "own.csv", model="exact", broker=broker, **choices
    )


@pytest.fixture
def mosquitto(start_mosquitto, tmp_path):
    """The URL of one that is running."""
    url = free_address()
    host, port = Node.parse(url).address
    (tmp_path / "broker.conf").write_text(
        f"listener {port} {host}\nallow_anonymous true\nset_tcp_nodelay true\nlog_dest none\n"
    )
    start_mosquitto("broker.conf", url)
    return url
