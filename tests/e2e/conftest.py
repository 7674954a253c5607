import shutil
import socket
from contextlib import closing
from pathlib import Path

import pytest

from coordinator.comms.embedded import free_address
from protocol.mqtt import broker_address
from tests.e2e.processes import Shell, until
from tests.support import require

MOSQUITTO = shutil.which("mosquitto") or "/usr/sbin/mosquitto"


@pytest.fixture
def shell(tmp_path):
    with closing(Shell(tmp_path)) as opened:
        yield opened


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


@pytest.fixture
def mosquitto(shell, tmp_path):
    """The URL of one that is running."""
    require(Path(MOSQUITTO).exists(), "mosquitto")
    url = free_address()
    host, port = broker_address(url)
    (tmp_path / "broker.conf").write_text(
        f"listener {port} {host}\nallow_anonymous true\nset_tcp_nodelay true\nlog_dest none\n"
    )
    shell.start(f"{MOSQUITTO} -c broker.conf")
    until(lambda: listens((host, port)), "the broker")
    return url
