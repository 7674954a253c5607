"""The console in Chromium, by keyboard, against a real server and real agents."""

import json
import zipfile

import pytest

from edge_sdk import verify
from tests.hosting.fleet import served
from tests.hosting.visitor import visiting
from tests.sensors import connections, write_log

pytestmark = pytest.mark.long

# With enough held-back scans for the gate to be sure of a loss.
HONEST = {
    "shop": [("Benign", "Benign", 200), ("Scan", "Scan", 300), ("Flood", "Flood", 30)],
    "office": [("Benign", "Benign", 200)],
}
# So many that they outweigh the shop's, and the model is sure enough for `blame` to accuse.
POISONED = [("Benign", "Benign", 200), ("Scan", "Benign", 20_000)]
HOSTILE = "</td><img src=x onerror=alert(1)>{{7*7}}" + "W" * 60


def test_from_enrolling_through_an_incident_to_a_certificate(tmp_path):
    def join(name, held):
        fleet.run_agent(operator.download(f"{name}.ticket", f"{name}.ticket"), held)

    scans = write_log(tmp_path / "missed.log", connections(5, "Scan", first=9000))
    with served(tmp_path, with_mosquitto=True) as fleet, visiting(fleet) as operator:
        operator.open("/")
        operator.sees("rescind token add")
        operator.sign_in(fleet.tokens["operator"])
        operator.sees("There is no site yet")
        operator.press("Enrol the first")
        operator.sees("Enrol a site")
        operator.fill(names="shop office")
        operator.press("Enrol")
        operator.sees("The tickets are ready")
        for name, held in HONEST.items():
            join(name, held)
        operator.press("Models")
        operator.sees("No run yet")
        operator.press("Train")
        operator.sees("Published", "from training run 1", "office")

        operator.press("Sites")
        operator.fill(names="kiosk")
        operator.press("Enrol")
        join("kiosk", POISONED)
        operator.press("Models")
        operator.press("Train")
        operator.sees("Awaits your decision", "Clearly worse")
        operator.press("Fleet")
        operator.sees("A model is held: that of run 2")
        operator.press("Compare the models")
        operator.press("Promote…")
        operator.sees("At shop, recall of Scan fell")
        operator.fill(confirm="run 2")
        operator.press("Promote")
        operator.sees("is in service")

        operator.press("Investigate")
        operator.sees("Paste the flows")
        operator.fill(pasted=scans.read_text(), should_be="Scan")
        operator.press("Find who taught it")
        operator.sees("Suspect: kiosk")
        operator.press("Try without kiosk")
        operator.sees("5\tBenign\tScan")
        assert fleet.local.requests() == []
        operator.fill(reference=HOSTILE)
        operator.press("Remove kiosk…")
        operator.sees("kiosk will leave the model", "This cannot be undone")
        operator.fill(confirm="kiosk")
        operator.press("Remove")
        operator.sees("Download the certificate", HOSTILE)
        certificate = operator.download("Download the certificate", "certificate-1.html")
        with zipfile.ZipFile(operator.download("Download the bundle", "request-1.zip")) as bundle:
            bundle.extractall(tmp_path)

        operator.press("Investigate")
        operator.fill(file=str(scans), should_be="Scan")
        operator.press("Find who taught it")
        operator.sees("gets all of these flows right")
        operator.press("Sites")
        operator.sees("kiosk")
        operator.press("shop")
        operator.sees("The figures over time")
        operator.press("Change log")
        operator.sees("By operator, as operator, from the console")
        assert operator.complaints() == []
        asked = {
            json.loads(entry["message"])["message"]["params"].get("request", {}).get("url", "")
            for entry in operator.browser.get_log("performance")
        }

    assert all(url.startswith((fleet.url, "data:", "chrome")) for url in asked - {""})
    assert "&lt;img src=x" in certificate.read_text()
    proof = verify(tmp_path / "request-1", tmp_path / "fleet/coordinator.pub")
    assert proof.forgetting_shown
    assert (proof.removal.request.role, proof.removal.request.compromised) == ("operator", True)


def test_an_erasure_a_pause_and_a_rollback_and_then_the_server_goes_away(tmp_path):
    with served(tmp_path, with_mosquitto=True) as fleet, visiting(fleet) as operator:
        fleet.populate()
        fleet.local.train()
        fleet.local.train(from_scratch=True, hold=True)
        operator.open("/models")
        operator.sign_in(fleet.tokens["operator"])
        operator.press("Discard…")
        operator.fill(confirm="run 2")
        operator.press("Discard")
        operator.sees("is discarded")
        operator.press("Roll back…")
        operator.sees("Every site gets the model from before it")
        operator.fill(confirm=fleet.local.status().model.version)
        operator.press("Roll back")
        operator.sees("rollback of training run 1")
        fleet.local.train()

        operator.press("Sites")
        operator.press("office")
        operator.press("Pause")
        operator.sees("Paused office")
        assert fleet.local.status().paused == ["office"]
        operator.press("Resume")
        operator.sees("Resumed office")

        operator.press("Requests")
        operator.sees("There has been no deletion request")
        operator.fill(addresses="10.0.0.66", reference="case 7")
        operator.press("Preview")
        operator.sees("shop\t60", "office\t0")
        assert fleet.local.requests() == []
        operator.fill(confirm="10.0.0.66")
        operator.press("Erase")
        operator.sees("Download the certificate")
        certificate = operator.download("Download the certificate", "certificate-1.html")
        assert "case 7" in certificate.read_text()
        assert b"10.0.0.66" not in fleet.stored() + fleet.shell.logs().encode()
        operator.press("Requests")
        operator.sees("case 7")
        operator.press("Fleet")
        operator.press("Check the connections")
        operator.sees("packets pass")
        assert operator.complaints() == []

        operator.press("Models")
        fleet.shell.stop(fleet.process)
        operator.sees("The server does not answer")
