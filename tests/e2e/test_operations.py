"""The operations manual works as it is written."""

import json
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.processes import listens
from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.fleet.embedded_broker import free_address
from protocol.transport.broker import Node
from tests.e2e.conftest import MOSQUITTO
from tests.e2e.processes import blocks, until
from tests.support import DATASET, SPLIT, require

PAGE = Path(__file__).parents[2] / "docs" / "operations.md"
WEB = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(port, path):
    try:
        with WEB.open(f"http://127.0.0.1:{port}{path}", timeout=30) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def metrics(port):
    families = text_string_to_metric_families(fetch(port, "/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


@pytest.mark.long
def test_the_manuals_commands_lead_from_nothing_to_a_tls_fleet_and_its_restore(shell, tmp_path):
    require(Path(MOSQUITTO).exists(), "mosquitto")
    write_flows(tmp_path / "own.csv", DATASET.schema, SPLIT.coordinator)
    write_flows(tmp_path / "north.csv", DATASET.schema, SPLIT.devices[0])
    broker, port = (Node.parse(free_address()).port for _ in range(2))
    on_server, on_device, *_ = commands = blocks(PAGE, "sh")
    assert (on_server.count("\n"), on_device.count("\n")) == (4, 2)
    script = (
        "".join(commands)
        .replace("fleet.example.org:8883", f"127.0.0.1:{broker}")
        .replace("9464", f"{port} --log-format json")
        .replace("mosquitto -c", f"{MOSQUITTO} -c")
    )

    running = {}
    for line in script.splitlines():
        if not line.endswith("&"):
            shell.run(line)
            continue
        running[Path(line.split()[0]).name] = process = shell.start(line.removesuffix("&"))
        if line.startswith("rescind serve"):
            shell.await_output(process, "Serving fleet")
        elif line.startswith("rescind-edge"):
            shell.await_output(process, "the broker is reached")
        else:
            until(lambda: listens(f"mqtts://127.0.0.1:{broker}"), "the broker")

    causes = [model.cause for model in Coordinator(tmp_path / "fleet").models()]
    assert causes[1:] == ["training run 1", "rollback of training run 1", "request 1"]
    assert [device.state for device in Coordinator(tmp_path / "restored").devices()] == ["removed"]
    found = metrics(port)
    assert (found["rescind_requests", "met"], found["rescind_healthy",]) == (1, 1)
    events = [json.loads(line) for line in shell.output(running["rescind"]).splitlines()]
    assert [event["method"] for event in events if event.get("request") == 1] == ["exact"]
    assert fetch(port, "/health")[0] == 200

    shell.stop(running.pop("mosquitto"))
    until(lambda: fetch(port, "/health")[0] == 503, "the outage to show")
    assert "the broker" in fetch(port, "/health")[1]
    assert shell.stop(*running.values()) == [0, 0]
    assert "mosquitto -c fleet/broker/mosquitto.conf" in shell.refusal("rescind serve --dir fleet")
