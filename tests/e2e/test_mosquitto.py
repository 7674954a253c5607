"""Real processes over a real Mosquitto: crashes, junk and a fleet that is offline."""

import shutil

import msgspec
import pytest
from paho.mqtt import publish

from benchmarks.simulator import reconfigure
from coordinator import Coordinator
from coordinator.store.folder import Store
from edge_sdk import Device
from protocol.transport.broker import Node
from protocol.transport.link import MAX_PACKET
from tests.e2e.processes import serve, until

NAMES = ["d0", "d1", "d2", "d3"]


@pytest.fixture
def broker(request, mosquitto, templates, tmp_path):
    """The address of a Mosquitto, at which a copy of a template is pointed."""
    shutil.copytree(templates / getattr(request, "param", "trained"), tmp_path, dirs_exist_ok=True)
    reconfigure(tmp_path, broker=mosquitto)
    return Node.parse(mosquitto).address


def publish_junk(broker, topics):
    junk = [b"", b"\xc1", b"hello", msgspec.msgpack.encode([1, "d0", b""]), bytes(MAX_PACKET + 9)]
    routes = [topics.route("d0", "coordinator"), topics.route("coordinator", "d0")]
    publish.multiple([(route, packet, 1) for route in routes for packet in junk], *broker)
    return len(junk)


@pytest.mark.parametrize("broker", ["joined"], indirect=True)
def test_training_outlives_junk_and_a_killed_coordinator(shell, broker, tmp_path):
    fleet, server = Coordinator(tmp_path / "fleet"), serve(shell)
    agents = [shell.start(f"rescind-edge run --dir devices/{name}") for name in NAMES]
    until(lambda: fleet.status().online == len(NAMES), "the agents")
    assert "being served already" in shell.refusal("rescind serve --dir fleet")

    sent = publish_junk(broker, Store(tmp_path / "fleet").config.fleet.topics)
    until(lambda: fleet.status().dropped_messages.get("oversized"), "the junk to be counted")
    assert fleet.status().dropped_messages["malformed"] == sent - 1

    assert shell.json("rescind train --rounds 5 --no-wait --dir fleet")["number"] == 1
    until(lambda: len(fleet.status().training.curve) >= 2, "two rounds")
    server.kill()
    server.wait()
    crashed = fleet.status()
    assert (crashed.serving, crashed.training.state) == (False, "running")
    assert crashed.model.version == "1.1"

    server = serve(shell)
    until(lambda: fleet.status().training.state != "running", "the run to end")
    run = fleet.status().training
    assert (run.state, len(run.curve)) == ("published", 5)
    assert run.curve[: len(crashed.training.curve)] == crashed.training.curve
    devices = [Device(tmp_path / "devices" / name) for name in NAMES]
    until(lambda: all(device.status().model == "1.2" for device in devices), "the new model")
    assert shell.stop(server, *agents) == [0] * 5
    assert "Traceback" not in shell.logs()


def test_a_compromised_device_is_removed_while_every_device_is_offline(shell, broker):
    serve(shell)

    request = shell.json("rescind forget --device d1 --compromised --yes --dir fleet")

    removal = request["removal"]
    assert (request["state"], removal["method"], removal["escalations"]) == (
        "deployed",
        "subtract",
        [],
    )
    assert removal["forgetting_shown"]
    assert len(request["removal"]["unconfirmed"]) == len(NAMES)
    verify = f"rescind-edge verify {request['receipt']} --key fleet/coordinator.pub --model"
    verification = shell.json(f"{verify} fleet/model.rescind")
    assert [retest["passed"] for retest in verification["retests"]] == [True]
    assert "older than the removal" in shell.refusal(f"{verify} devices/d0/model.rescind")
    assert "removed, revoked" in shell.run("rescind devices --dir fleet").stdout
