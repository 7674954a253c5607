"""Three nodes of nats-server, from the configuration in `deploy/`."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.simulator import reconfigure
from coordinator import Coordinator
from coordinator.fleet.embedded_broker import free_address
from coordinator.store.folder import Store
from edge_sdk import Device, verify
from protocol.transport.broker import Node
from protocol.transport.mqtt import MqttLink, Unreachable
from tests.e2e.processes import until
from tests.support import require

CONFIGURATION = Path(__file__).parents[2] / "deploy/nats/node.conf"


def start_nodes(shell, ports):
    inner = [Node.parse(free_address()).port for _ in ports]
    routes = ", ".join(f"nats://127.0.0.1:{port}" for port in inner)
    return {
        port: shell.start(
            f"env -C fleet/broker NODE=node{port} MQTT='\"127.0.0.1:{port}\"' "
            f"CLUSTER='\"127.0.0.1:{cluster}\"' ROUTES='[{routes}]' STORE={shell.folder}/{port} "
            f"nats-server -c {CONFIGURATION}"
        )
        for port, cluster in zip(ports, inner, strict=True)
    }


def is_ready(url, store):
    with suppress(Unreachable):
        MqttLink(url, "probe", "probe", lambda: store.credentials.access).close()
        return True


@pytest.mark.long
def test_training_and_a_removal_finish_while_a_node_is_killed(shell, templates, tmp_path):
    require(shutil.which("nats-server"), "nats-server")
    ports = [Node.parse(free_address()).port for _ in range(3)]
    urls = [f"mqtts://127.0.0.1:{port}" for port in ports]
    shutil.copytree(templates / "joined", tmp_path, dirs_exist_ok=True)
    reconfigure(tmp_path, broker=",".join(urls))
    nodes, store = start_nodes(shell, ports), Store(tmp_path / "fleet")
    until(lambda: all(is_ready(url, store) for url in urls), "the cluster")

    with ExitStack() as stack:
        fleet = stack.enter_context(Coordinator(tmp_path / "fleet"))
        used = {link.raddr.port for link in psutil.Process().net_connections() if link.raddr}
        (coordinators_node,) = [nodes[port] for port in ports if port in used]
        devices = [stack.enter_context(Device(path)) for path in sorted(tmp_path.glob("devices/*"))]
        until(lambda: fleet.status().online == len(devices), "the agents")
        run = fleet.train(rounds=6, on_progress=lambda run: run.curve and coordinators_node.kill())
        request = fleet.forget(devices=["d0"])
        version = fleet.status().model.version
        expected = [None, version, version, version]
        until(lambda: [device.status().model for device in devices] == expected, "the model")

    assert coordinators_node.poll() == -9
    assert (run.state, len(run.curve)) == ("published", 6)
    assert verify(request.receipt, tmp_path / "fleet/coordinator.pub").removal.request.number == 1
