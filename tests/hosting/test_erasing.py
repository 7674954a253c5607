"""An erasure from the console, over Mosquitto with TLS, with a third of the gateways away."""

import json
import re
from contextlib import ExitStack

import httpx

from coordinator import Coordinator
from coordinator.fleet.embedded_broker import free_address
from edge_sdk import Device
from tests.e2e.processes import serve, until
from tests.hosting.visitor import hidden
from tests.sensors import connections
from tests.support import new_token

HELD = {"shop": "Flood", "office": "Benign", "ship": "Scan"}


def flows(kind):
    return [json.loads(each.json()) for each in connections(60, kind)]


def test_it_changes_no_answer_and_ends_by_itself(shell, start_mosquitto, tmp_path):
    broker, folder = free_address().replace("mqtt:", "mqtts:"), tmp_path / "fleet"
    fleet = Coordinator.create(folder, classes=["Scan", "Flood"], broker=broker)
    tickets = fleet.enroll(*HELD, into=tmp_path)
    start_mosquitto("fleet/broker/mosquitto.conf", broker)
    (url,) = re.findall(r"http://[\d.:]+", shell.output(serve(shell, "--http 127.0.0.1:0")))
    with ExitStack() as stack:
        devices = {t.stem: stack.enter_context(Device.join(t, tmp_path / t.stem)) for t in tickets}
        for name, kind in HELD.items():
            devices[name].add(flows(kind), label=kind)
        until(lambda: all(each.rows for each in fleet.devices()), "the rows")
        fleet.train()
        digest = fleet.status().model.digest
        devices["ship"].stop()
        client = httpx.Client(base_url=url, timeout=60, trust_env=False, follow_redirects=True)
        console = stack.enter_context(client)
        console.post("/sign-in", data={"token": new_token(folder, "me", "operator")})
        form = {"proof": hidden(console.get("/"))["proof"], "addresses": "192.0.2.200"}

        preview = console.post("/requests/erase", data=form)
        assert all(words in preview.text for words in ("it is offline", "keeps its part", "office"))
        console.post("/requests/erase", data=hidden(preview) | {"confirm": "192.0.2.200"})
        until(lambda: "Still open" in console.get("/requests/1").text, "the interim receipt")

        assert "Yet to search: ship" in console.get("/requests/1").text
        assert "Interim certificate" in console.get("/requests/1/certificate").text
        check = "rescind verify fleet/receipts/request-1.json --strict --dir fleet"
        assert "still open" in shell.run(check, status=1).stderr
        assert {each.label for each in devices["office"].score(flows("Scan"))} == {"Scan"}

        devices["ship"].start()
        until(lambda: "Forgetting shown" in console.get("/requests/1").text, "the final receipt")

        page = console.get("/requests/1/certificate").text
        assert all(words in page for words in ("No such record was found", "covered 3 gateways"))
        assert {model.digest for model in fleet.models()[1:]} == {digest}
        (tmp_path / "bundle.zip").write_bytes(console.get("/requests/1/bundle").content)
        shell.run("rescind verify bundle.zip --strict --address 192.0.2.200 --dir fleet")
