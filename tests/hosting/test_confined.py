"""A token that is confined to one group finds nothing of another's, by any route."""

import io
import zipfile

import pytest

from coordinator.operations.command import PREFIX
from coordinator.server import openapi
from coordinator.server.console.dispatch import PAGES
from edge_sdk import Device
from tests.e2e.processes import until
from tests.hosting.fleet import served
from tests.hosting.visitor import hidden, signed_in
from tests.sensors import connections, write_log

pytestmark = pytest.mark.xdist_group("confined")

SITES = {
    "ours": [("Benign", "Benign", 200), ("Scan", "Scan", 30)],
    "rival-hq": [("Benign", "Benign", 1777), ("Scan", "Scan", 30), ("Flood", "Flood", 30)],
    "rival-depot": [("Benign", "Benign", 300)],
}
OURS, THEIRS = 3, (1, 2, 4)  # requests
FOR_THE_RIVAL = {
    "names": ["rival-hq"], "devices": ["rival-hq"], "device": "rival-hq", "request": 2,
    "group": "rivals", "limits": {"rows": 5}, "address": "10.0.0.1", "id": "0" * 16,
    "label": "Scan", "kind": "paused", "subjects": ["rival-depot"], "flows": {"text": "a"},
    "source": {"text": "a"}, "model": "edge", "every": "1d", "percent": 1.0, "name": "New",
    "broker": "mqtt://127.0.0.1:1", "addresses": ["10.0.0.1"],
}  # fmt: skip


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The rival has requests, orders, alerts, a pause and a held model's objection."""
    with served(tmp_path_factory.mktemp("confined")) as fleet:
        local = fleet.local
        fleet.populate(SITES)
        local.enroll("rival-gone", into=fleet.folder)
        local.group("mine", "ours")
        local.group("rivals", "rival-hq", "rival-depot", "rival-gone")
        local.train()
        local.forget(devices=["rival-gone"], reference="rival case")
        local.erase(["10.9.9.9"], devices=["rival-hq"], reference="rival case")
        local.erase(["10.9.9.8"], devices=["ours"], reference="our case")
        local.erase(["10.9.9.7"], reference="rival and everyone")
        local.limit(group="rivals", rows=987_654)
        local.pause("rival-depot")
        (rival := Device(fleet.folder / "rival-hq")).limit(share_alerts=True)
        list(rival.detect(write_log(fleet.folder / "seen.log", connections(7, "Scan", first=5000))))
        rival.limit(threads=2)
        until(local.alerts, "the rival's alerts")
        local.train(hold=True)
        fleet.tokens["confined"] = fleet.token("customer", "operator", "mine")
        yield fleet


def secrets_of(fleet):
    rival, scores = fleet.device("rival-hq"), fleet.local.status().evaluation
    judged = next(site.rows for site in scores.sites if site.name == "rival-hq")
    counts = (rival.rows, 987_654, rival.rows + fleet.device("ours").rows)
    spelled = [form.format(n) for n in counts for form in (":{}", " {:,}", ">{:,}")]
    together = scores.overall.rows
    return ["rival", rival.pseudonym, *spelled, f'"rows":{judged},', f"On {together:,} distinct"]


def text_of(answer):
    if answer.headers.get("content-type") != "application/zip":
        return answer.text
    with zipfile.ZipFile(io.BytesIO(answer.content)) as bundle:
        return "".join(bundle.read(name).decode("latin-1") for name in bundle.namelist())


def state_of(fleet):
    return fleet.client("viewer").get(f"{PREFIX}/changes").json()["total"]


def test_every_route_of_the_api(fleet):
    client, secrets, before = fleet.client("confined"), secrets_of(fleet), state_of(fleet)
    seen = ""
    for method, path, kind in openapi.offered():
        if method == "POST":
            fields = {name: FOR_THE_RIVAL.get(name) for name in kind.__struct_encode_fields__}
            answer = client.post(path, json={k: v for k, v in fields.items() if v is not None})
            assert answer.status_code in (403, 404), path
            continue
        for number in THEIRS if "{" in path else ():
            assert client.get(path.format(request=number, run=1)).status_code in (403, 404), path
        answer = client.get(path.format(request=OURS, run=1))
        assert answer.status_code == (200 if kind.spec.for_groups else 403), path
        assert [each for each in secrets if each in text_of(answer)] == [], path
        seen += text_of(answer)

    status = client.get(f"{PREFIX}/status").json()
    assert (status["devices"], status["online"], status["held"]) == (1, 1, None)
    assert client.get(f"{PREFIX}/requests").json()["total"] == 1
    assert "our case" in seen
    assert client.get("/metrics").status_code == 403
    assert state_of(fleet) == before


def test_every_page_of_the_console(fleet):
    (client, proof), secrets = signed_in(fleet, "confined"), secrets_of(fleet)
    before = state_of(fleet)
    form = proof | {"confirm": "rival-hq", "devices": "rival-hq", "addresses": "10.0.0.1"}
    form |= {"rows": "5", "address": "10.0.0.1", "site": "rival-hq", "finding": "0" * 16}
    form |= {"label": "Scan", "kind": "paused", "scope": "group rivals", "limit": "rows"}
    for page in PAGES:
        method, path = page.route.replace(":id", "").split()
        theirs = path.format(name="rival-hq", request=2)
        if method == "POST":
            assert client.post(theirs, data=form).status_code in (403, 404), path
            continue
        assert theirs == path or client.get(theirs).status_code == 404, path
        answer = client.get(path.format(name="ours", request=OURS))
        assert answer.status_code == (200 if page.for_groups else 403), path
        assert [each for each in secrets if each in text_of(answer)] == [], path

    assert "1 of 1" in client.get("/").text
    assert state_of(fleet) == before


def test_it_erases_and_orders_only_at_its_own_sites(fleet):
    (client, proof), held = signed_in(fleet, "confined"), fleet.device("rival-hq").rows

    preview = client.post("/requests/erase", data=proof | {"addresses": "10.0.0.66"})
    done = client.post("/requests/erase", data=hidden(preview) | {"confirm": "10.0.0.66"})
    ordered = client.post("/orders/limit", data=proof | {"whom": "mine", "threads": "2"})

    until(lambda: fleet.local.requests()[-1].state == "deployed", "the erasure")
    request = fleet.local.requests()[-1]
    assert (request.sites_named, request.filed_by) == (["ours"], "customer")
    assert "ours" not in fleet.local.status().not_in_model
    assert fleet.device("rival-hq").rows == held
    assert "For group mine" in ordered.text
    assert "rival" not in preview.text + done.text + ordered.text + client.get(done.url).text
