"""Looking after gateways in Chromium, against real agents and Mosquitto with TLS."""

import json
import signal
from datetime import timedelta

import pytest
from msgspec.structs import replace

from coordinator.store.folder import Store
from coordinator.store.records import now
from edge_sdk import Device
from tests.e2e.processes import until
from tests.hosting.fleet import served
from tests.hosting.visitor import visiting
from tests.sensors import connections, write_log

pytestmark = pytest.mark.long

SITES = {
    "shop": [("Benign", "Benign", 200), ("Scan", "Scan", 300), ("Flood", "Flood", 30)],
    "office": [("Benign", "Benign", 200)],
    "kiosk": [("Benign", "Benign", 200)],
}


@pytest.fixture
def fleet(tmp_path):
    with served(tmp_path, with_mosquitto=True) as fleet:
        for ticket in fleet.local.enroll(*SITES, into=tmp_path):
            fleet.run_agent(ticket, SITES[ticket.stem])
        fleet.local.train()
        yield fleet


@pytest.fixture
def operator(fleet):
    with visiting(fleet) as operator:
        operator.open("/")
        operator.sign_in(fleet.tokens["operator"])
        yield operator


def append(fleet, site, made):
    with (fleet.folder / f"{site}.log").open("a") as log:
        log.writelines(each.tsv() for each in made)


def test_gateways_that_die_or_stop_detecting_show_and_a_doctor_revives_none(fleet, operator):
    operator.sees("3 of 3")
    fleet.agents["office"].kill()
    fleet.agents["kiosk"].send_signal(signal.SIGSTOP)  # as silent as a cut cable
    operator.sees("1 of 3", "Offline: kiosk", "office (last heard", "Check its power")

    found = fleet.shell.findings("rescind-edge doctor --dir office", status=1)
    assert (found["coordinator"], found["agent"]) == ("ok", "broken")
    assert not fleet.device("office").online
    operator.open("/sites/office")
    operator.press("Acknowledge")
    operator.sees("Acknowledged.", "Health, when it was last heard", "Free disk")
    operator.press("Fleet")
    operator.sees("Offline: kiosk", "Acknowledged, and still so")
    assert "office (last" not in operator.text

    fleet.agents["kiosk"].send_signal(signal.SIGCONT)
    (fleet.folder / "office/last-flow").unlink(missing_ok=True)
    fleet.shell.start("rescind-edge run --dir office")
    Device(fleet.folder / "shop").limit(rows=560)
    operator.sees("3 of 3", "Not detecting: office", "Nearly at its limit of rows: shop")
    operator.press("Sites")
    operator.sees("Not detecting online")  # as on a phone, where `sees` leaves it


def test_orders_reach_a_group_wait_for_the_absent_and_can_be_refused(fleet, operator):
    for name in ("office", "kiosk"):
        operator.open(f"/sites/{name}")
        operator.fill(group="branches")
        operator.press("Move")
    fleet.shell.stop(fleet.agents["kiosk"])
    operator.press("Orders")
    operator.fill(whom="branches", threads="2")
    operator.press("Order the limits")
    operator.sees("For group branches", "Applied by 1 of 2", "It waits for kiosk")
    fleet.start_agent("kiosk")
    operator.sees("Applied by 2 of 2")
    fleet.shell.run("rescind-edge limits --no-orders --dir kiosk")
    operator.sees("Refused by kiosk")

    append(fleet, "office", connections(300, "Scan", first=9000))
    findings = fleet.folder / "office.findings"
    found = json.loads(until(lambda: findings.read_text().splitlines(), "a finding")[0])
    operator.fill(site="office", finding=found["id"], label="Scan")
    operator.press("Order the label")
    operator.sees(found["id"], "Labelled")
    assert Device(fleet.folder / "office").status().rows["Scan"] > 0

    operator.fill(form="silence", devices="office", address="10.0.0.66")
    operator.press("Order the silence")
    operator.sees("Silence flows to or from 10.0.0.66", "Applied by 1 of 1")
    operator.press("End it")
    until(lambda: not Device(fleet.folder / "office").silences(), "the silence to end")

    operator.open("/sites?group=branches")
    operator.sees("office", "kiosk")
    assert "shop" not in operator.text


def test_the_gate_and_blame_when_one_site_calls_anothers_scans_benign(fleet, operator):
    scans = write_log(fleet.folder / "scans.log", connections(5, "Scan", first=90_000))
    operator.press("Investigate")
    operator.fill(pasted=scans.read_text())
    operator.press("Find who taught it")
    operator.sees("The model calls 5 flows Scan, which is not questioned")
    assert "Suspect" not in operator.text
    operator.browser.back()
    operator.fill(file=str(scans))
    operator.press("Find who taught it", fails=True)
    operator.sees("paste flows or choose a file, but not both")
    operator.fill(should_be="Scan")
    operator.press("Find who taught it")
    operator.browser.refresh()
    operator.press("Keep them")
    operator.sees("Kept 5 new flows")

    lies = write_log(fleet.folder / "lies.log", connections(5000, "Scan", first=1000))
    Device(fleet.folder / "kiosk").add(lies, label="Benign")
    until(lambda: fleet.device("kiosk").rows > 1000, "the new rows")
    operator.press("Models")
    operator.press("Train")
    operator.sees("Awaits your decision", "kept attacks, and loses", "Clearly worse")
    fleet.shell.stop(fleet.agents["shop"])
    operator.press("Ask the sites again")
    operator.sees("At shop, recall of Scan fell")
    operator.press("Train")
    operator.sees("This deletes the held model of run 2")
    operator.open("/sites/office")
    operator.press("Pause")
    operator.sees("Pause, and lose the held model?")
    operator.press("Requests")
    operator.fill(addresses="10.0.0.7")
    operator.press("Preview")
    operator.browser.refresh()
    operator.sees("deletes the held model of run 2", "kept attacks")

    operator.press("Models")
    operator.fill(every="10s")
    operator.press("Set the schedule")
    Device(fleet.folder / "office").add(scans, label="Scan")
    operator.sees("Run 3 is held", "not judged at shop", "No site judged Flood")
    operator.press("Turn it off")
    operator.sees("Nothing is scheduled")
    operator.press("Promote…")
    operator.sees("Not judged at shop")
    operator.fill(confirm="run 3")
    operator.press("Promote")

    operator.press("Investigate")
    operator.fill(pasted=scans.read_text(), should_be="Scan")
    operator.press("Find who taught it")
    operator.sees("The true class is Scan", "kiosk holds such flows as Benign", "flows as Scan")
    operator.press("Try without kiosk")
    operator.sees("5\tBenign\tScan", "It catches 5 of the 5 kept attacks")


def test_pages_say_what_is_so(fleet, operator):
    operator.open("/sites/office")
    operator.press("Pause")
    operator.press("Models")
    operator.sees("shop", "Rows judged")
    operator.open("/sites/office")
    operator.press("Revoke…")
    operator.fill(confirm="office")
    operator.press("Revoke")
    operator.sees("It is also paused")
    assert "stays" not in operator.text
    operator.press("New ticket…")
    operator.fill(confirm="office")
    operator.press("Make the ticket")
    operator.browser.refresh()
    operator.press("its page")
    operator.sees("Invited")
    assert "Online" not in operator.text
    operator.browser.back()
    operator.sees("office.ticket")

    fleet.local.enroll("late", into=fleet.folder)
    with Store(fleet.folder / "fleet").members.edit("late") as member:
        member.invitation = replace(member.invitation, expires=now() - timedelta(days=1))
    operator.open("/sites/late")
    operator.sees("Ticket expired")
    assert "Invited" not in operator.text
    operator.press("Sites")
    operator.fill(names="late")
    operator.press("Enrol")
    operator.sees("There is a ticket already for late")

    operator.press("Models")
    operator.fill(every="10ms")
    operator.press("Set the schedule", fails=True)
    fleet.local.train()
    operator.sees("is not a period", "from training run 2")

    Device(fleet.folder / "kiosk").add(
        write_log(fleet.folder / "more.log", connections(50, "Benign", first=700)), label="Benign"
    )
    until(lambda: fleet.device("kiosk").rows > 180, "the new rows")
    fleet.shell.stop(fleet.agents["kiosk"])
    fleet.local.schedule("10s")
    operator.sees("the new rows are at kiosk, which was away")
    fleet.local.schedule(None)

    operator.press("Requests")
    operator.fill(addresses="10.0.0.66", devices="shop")
    operator.press("Preview")
    operator.fill(confirm="10.0.0.66")
    operator.press("Erase")
    operator.sees("from operator", "It covers shop")
