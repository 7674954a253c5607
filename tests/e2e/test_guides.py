"""The guides work as they are written."""

import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest

from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.demo.datasets import synthetic_dataset
from edge_sdk import Device
from edge_sdk.common.readers.sensors.connections import SENSOR_FIELDS
from tests.e2e.processes import blocks, until
from tests.edge_sdk.watching import append
from tests.sensors import connections, write_log

DOCS = Path(__file__).parents[2] / "docs"
PAGE = DOCS / "getting-started.md"


def follow_the_page(shell, page, once_trained=lambda: None):
    """Run every line, and wait where the page says to. Returns what is left running."""
    running = []
    for line in "".join(blocks(page, "sh")).splitlines():
        if line.endswith("&"):
            running.append(shell.start(line.removesuffix("&")))
        else:
            shell.run(line)
        if line.startswith("rescind serve"):
            shell.await_output(running[-1], "Serving fleet")
        if line.startswith("rescind devices"):
            fleet = Coordinator(shell.folder / "fleet")
            until(lambda fleet=fleet: all(device.rows for device in fleet.devices()), "rows")
        if line.startswith("rescind evaluate"):
            once_trained()
    return running


@pytest.mark.long
def test_the_pages_commands_build_a_fleet_and_end_in_three_receipts(shell, tmp_path):
    dataset = synthetic_dataset(4000, seed=2)
    dataset.flows.labels[dataset.flows.labels == "Scan"] = "Reconnaissance"
    write_flows(tmp_path / "flows.csv", dataset.schema, dataset.flows)

    running = follow_the_page(shell, PAGE)

    alerts = [json.loads(line) for line in (tmp_path / "alerts.jsonl").read_text().splitlines()]
    assert 400 < len(alerts) < 700  # 55% of the 1,000 flows are attacks
    assert all(alert["class"] != "Benign" and 0 < alert["score"] <= 1 for alert in alerts)
    requests = shell.json("rescind requests --dir fleet")
    assert [(r["scope"], r["state"]) for r in requests] == [
        ("device", "deployed"),
        ("class", "deployed"),
        ("rows", "deployed"),
    ]
    west, north = Device(tmp_path / "west").status(), Device(tmp_path / "north").status()
    assert (west.removed, west.rows, west.model, len(west.receipts)) == (True, {}, None, 1)
    assert "Reconnaissance" not in north.rows
    assert f"Model {north.model}" in shell.run("rescind status --dir fleet").stdout

    (tmp_path / "example.py").write_text("".join(blocks(PAGE, "python")))
    assert "Detection(" in shell.run("python example.py").stdout

    assert shell.stop(*running) == [0] * 4
    assert "Traceback" not in shell.logs()


@pytest.mark.long
def test_unlabelled_logs_lead_to_a_finding_and_a_receipt_without_torch(shell, tmp_path):
    write_log(tmp_path / "quiet.log", connections(600, "Benign"))
    write_log(tmp_path / "eve.json", connections(600, "Benign", "Scan", first=2000), "eve")
    write_log(tmp_path / "flood.log", connections(300, "Flood", first=3000), "json")
    write_log(tmp_path / "conn.log", [])
    live, findings = connections(200, "Benign", "Scan", first=4000), tmp_path / "findings.json"
    write_log(tmp_path / "office.log", connections(600, "Benign", first=5000))
    shell.hide("torch", "onnxscript")
    assert "ModuleNotFoundError" in shell.run("python -c 'import torch'", status=1).stderr

    def attack():
        append(tmp_path / "conn.log", live)
        until(lambda: findings.read_text().endswith("\n"), "a finding")

    running = follow_the_page(shell, DOCS / "sensors.md", attack)

    assert Device(tmp_path / "zeek").status().rows["Scan"] >= 5
    piped = shell.run("cat conn.log | rescind-edge detect - --all --dir zeek").stdout
    assert piped.count("\n") == len(live)
    requests = shell.json("rescind requests --dir fleet")
    assert [(r["scope"], r["removal"]["strength"]) for r in requests] == [
        ("device", "exact"),
        ("own", "exact"),
    ]
    assert "Device suricata" in (tmp_path / "report.html").read_text()
    assert shell.stop(*running) == [0] * 3
    assert "Traceback" not in shell.logs()
    *updates, found = map(json.loads, findings.read_text().splitlines())
    assert {each["id"] for each in updates} <= {found["id"]}
    assert (found["kind"], found["host"]) == ("scan", "10.0.0.66")
    assert found["flows"] == sum(each.kind == "Scan" for each in live)
    shown = json.loads(blocks(DOCS / "sensors.md", "json")[0])
    assert (found.keys(), found["examples"][0].keys()) == (
        shown.keys(),
        shown["examples"][0].keys(),
    )


@pytest.mark.long
def test_missed_attacks_lead_to_their_poisoner_and_a_receipt(shell, tmp_path):
    write_log(tmp_path / "missed.log", connections(5, "Scan", first=9000))
    held = {
        "shop": [("Benign", "Benign", 200), ("Scan", "Scan", 30)],
        "office": [("Benign", "Benign", 200)],
        "depot": [("Benign", "Benign", 200), ("Scan", "Benign", 5000)],
    }
    with ExitStack() as stack:
        fleet = Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker="embedded")
        stack.enter_context(fleet)
        for ticket in fleet.enroll(*held, into=tmp_path):
            device = Device.join(ticket, tmp_path / ticket.stem)
            for kind, label, rows in held[ticket.stem]:
                write_log(tmp_path / "rows.log", connections(rows, kind))
                device.add(tmp_path / "rows.log", label=label)
            stack.enter_context(device)
        until(lambda: all(device.rows for device in fleet.devices()), "rows")
        fleet.train()
        outputs = {}
        for line in "".join(blocks(DOCS / "incidents.md", "sh")).splitlines():
            if "--explain" in line:
                version = fleet.status().model.version
                until(lambda v=version: Device(tmp_path / "shop").status().model == v, "the model")
            outputs.setdefault(line.split()[1], []).append(shell.run(line).stdout)

    assert "Suspect: depot." in outputs["blame"][0]
    assert outputs["blame"][1].endswith("The model gets all of these flows right.\n")
    assert re.search(r"5 +Benign +Scan", outputs["forget"][0])
    assert "Paused: depot" in outputs["status"][0]
    assert "depot labels as Benign what shop labels as Scan" in outputs["status"][0]
    alerts = list(map(json.loads, (tmp_path / "explained.jsonl").read_text().splitlines()))
    shown = json.loads(blocks(DOCS / "incidents.md", "json")[0])
    assert [alert["because"][0].keys() for alert in alerts] == [shown.keys()] * 5
    fields = SENSOR_FIELDS["zeek"]
    assert all(r["field"] == fields.get(r["feature"], r["feature"]) for r in alerts[0]["because"])


@pytest.mark.long
def test_a_request_about_an_address_leads_to_a_certificate(shell, tmp_path):
    with ExitStack() as stack:
        fleet = Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker="embedded")
        stack.enter_context(fleet)
        for ticket in fleet.enroll("shop", "depot", into=tmp_path):
            device = Device.join(ticket, tmp_path / ticket.stem)
            for kind, rows in (("Benign", 200), ("Scan", 30 * (ticket.stem == "depot"))):
                if rows:
                    device.add([each.record() for each in connections(rows, kind)], label=kind)
            stack.enter_context(device)
        until(lambda: all(device.rows for device in fleet.devices()), "rows")
        fleet.train()
        lines = "".join(blocks(DOCS / "erasure.md", "sh")).splitlines()
        preview, tried, erased, _, verified, _ = (shell.run(line).stdout for line in lines[:6])
        left = Device(tmp_path / "depot").status().rows
        refusal = shell.refusal(lines[4].replace("10.0.0.66", "10.0.0.67"))
        for line in lines[6:]:
            shell.run(line)

    assert "depot: 30 flows" in preview
    assert "shop: 0 flows" in preview
    assert "Nothing was removed" in tried
    assert "30 flow(s) matched" in erased
    assert "Reference: Case 2026-114" in erased
    assert "About 10.0.0.66: yes" in verified
    assert "not about 10.0.0.67" in refusal
    assert left == {"Benign": 200}
    page = (tmp_path / "request-1/certificate.html").read_text()
    assert page == (tmp_path / "again.html").read_text()
    assert not re.search(r"depot|shop|10\.0\.0\.66", page)
    (tmp_path / "digest.py").write_text(blocks(DOCS / "receipts.md", "python")[0])
    subject = shell.json("rescind verify request-1 --dir fleet")["removal"]["after"]["digest"]
    assert shell.run("cd fleet && python ../digest.py").stdout == f"{subject}\n"


@pytest.mark.long
def test_an_auditor_recomputes_a_removal_with_the_device_install_alone(shell, tmp_path):
    with ExitStack() as stack:
        fleet = Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker="embedded")
        stack.enter_context(fleet)
        for ticket in fleet.enroll("shop", "office", "depot", into=tmp_path):
            device = stack.enter_context(Device.join(ticket, tmp_path / ticket.stem))
            until(lambda device=device: device.status().model, "the first model")
            for kind in ("Benign", "Scan"):
                device.add([each.record() for each in connections(99, kind)], label=kind)
        until(lambda: all(device.rows > 100 for device in fleet.devices()), "rows")
        fleet.train()
        removal, export, check, status = "".join(blocks(DOCS / "auditing.md", "sh")).splitlines()
        shell.run(removal)
        until(lambda: not fleet.status().unconfirmed, "the gateways")
        shell.run(export)
    shell.hide("torch", "scipy", "sklearn", "onnxruntime")

    assert shell.run(check).stdout.endswith(blocks(DOCS / "auditing.md", "text")[0])
    assert "checked and cosigned the release of 1.3" in shell.run(status).stdout
