"""The HTTP API of a real server: roles, repeats, limits and the change log."""

import base64
import gzip
import json
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from coordinator.server.limits import MOST_BODY_BYTES
from tests.e2e.processes import until
from tests.hosting.fleet import served
from tests.sensors import connections, write_log

pytestmark = pytest.mark.xdist_group("api")


def settled(fleet):
    def is_idle():
        status = fleet.local.status()
        return not status.open_requests and status.training.state not in ("queued", "running")

    until(is_idle, "the queued work")


def test_every_described_route_as_a_stranger_a_viewer_and_an_operator(tmp_path, mosquitto):
    flows = {"text": write_log(tmp_path / "a.log", connections(40, "Scan", first=900)).read_text()}
    # In an order in which each can succeed. A route that is missing here fails the test.
    posted = {
        "doctor": {},
        "enroll": {"names": ["spare"]},
        "group": {"names": ["spare"], "group": "north"},
        "set_limits": {"group": "north", "limits": {"threads": 2}},
        "add_silence": {"group": "north", "address": "10.0.0.9"},
        "remove_silence": {"id": "none"},
        "label": {"device": "shop", "id": "0" * 16, "label": "Scan"},
        "acknowledge": {"kind": "paused"},
        "revoke": {"names": ["spare"]},
        "add_class": {"name": "Worm"},
        "add_rows": {"source": flows, "label": "Scan"},
        "train": {"hold": True},
        "evaluate": {},
        "promote": {},
        "blame": {"flows": flows, "should_be": "Benign"},
        "trial": {"devices": ["shop"], "flows": flows},
        "rollback": {},
        "pause": {"names": ["office"]},
        "resume": {"names": ["office"]},
        "switch": {"model": "exact", "hold": True},
        "discard": {},
        "limit_false_alarms": {"percent": None},
        "forget": {"devices": ["office"]},
        "remove_rows": {"source": flows},
        "erase": {"addresses": ["192.0.2.99"]},
        "export_audit": {"request": 1},
        "retry": {"request": 1},
        "close_request": {"request": 1},
        "schedule": {"every": "24h"},
        "finish_move": {},
        "cancel_move": {},
        "rotate_key": {},
        "move_broker": {"broker": mosquitto},
    }
    answers = dict.fromkeys(["retry", "close_request", "finish_move", "cancel_move"], 409)
    answers |= {"remove_silence": 404, "acknowledge": 404}
    with served(tmp_path) as fleet:
        fleet.populate()
        fleet.local.train()
        clients = [fleet.client(each) for each in (None, "rescind_wrong", "viewer", "operator")]
        description = clients[0].get("/api/v1/openapi.json").json()
        routes = {
            operation["operationId"]: (method, path.format(run=1, request=1), operation)
            for path, methods in description["paths"].items()
            for method, operation in methods.items()
        }
        read = [name for name, (method, *_) in routes.items() if method == "get"]
        assert {*posted, *read} == set(routes)

        for name in [*posted, *read]:
            method, path, operation = routes[name]
            log = clients[2].get("/api/v1/changes").json()
            *refused, looked = (c.request(method, path, json=posted.get(name)) for c in clients[:3])
            assert [answer.status_code for answer in refused] == [401, 401], name
            assert looked.status_code == (200 if name in read else 403), name
            assert operation["security"] == [{"token": ["viewer" if name in read else "operator"]}]
            assert clients[2].get("/api/v1/changes").json() == log
            done = clients[3].request(method, path, json=posted.get(name))
            assert done.status_code == answers.get(name, 200), (name, done.text)
            if done.is_success:
                (described,) = operation["responses"]["200"]["content"]
                assert done.headers["content-type"].startswith(described)
            settled(fleet)

        logged = [c["action"] for c in log["items"] if c["author"]["name"] == "operator"]
        unlogged = {"doctor", "evaluate", "blame", "trial", *answers}
        assert logged[::-1] == [name for name in posted if name not in unlogged]
        assert {r.removal.request.role for r in fleet.local.requests()} == {"operator"}
    referred = {each.partition('"')[0] for each in json.dumps(description).split("/schemas/")[1:]}
    assert referred <= set(description["components"]["schemas"])


def test_a_repeated_post_files_one_request(trained):
    trained.local.enroll("leaver", into=trained.folder)
    before, key = len(trained.local.requests()), {"Idempotency-Key": secrets.token_hex()}

    def forget(name):
        body = {"devices": [name]}
        return trained.client("operator").post("/api/v1/requests/forget", json=body, headers=key)

    assert forget("nobody").status_code == 404  # a refusal does not use the key up
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(forget, ["leaver"] * 4))
    settled(trained)

    assert {answer.json()["number"] for answer in answers} == {before + 1}
    assert forget("leaver").json()["state"] == "deployed"
    assert forget("office").status_code == 422
    assert len(trained.local.requests()) == before + 1


def test_a_repeat_of_what_queues_nothing_says_that_it_is_done(trained):
    operator, key = trained.client("operator"), {"Idempotency-Key": "once"}
    first = operator.post("/api/v1/devices/enroll", json={"names": ["new"]})
    _, second = (
        operator.post("/api/v1/devices/revoke", json={"names": ["new"]}, headers=key) for _ in "12"
    )
    assert "done already" in second.json()["message"]
    ticket = json.loads(base64.b64decode(first.json()["new"]))
    assert ticket["token"].encode() not in trained.stored()


@pytest.mark.parametrize(
    ("call", "body", "status", "words"),
    [
        ("POST /requests/forget", b'{"device": "shop"}', 400, "unknown field `device`"),
        ("POST /requests/forget", b'{"devices": "shop"}', 400, "Expected `array`"),
        ("POST /requests/forget", b'{"devices": ["\xff"]}', 400, "openapi.json"),
        ("POST /requests/forget", b"[" * 100_000, 400, "openapi.json"),
        ("POST /requests/forget?dry_run=true", b'{"devices": ["shop"]}', 400, "as JSON"),
        ("POST /requests/forget", b" " * (MOST_BODY_BYTES + 1), 413, "at most 1,048,576"),
        ("POST /requests/forget", [b" " * MOST_BODY_BYTES, b" "], 413, "at most 1,048,576"),
        ("POST /runs/train", b'{"rounds": 10001}', 400, "1 to 10,000 rounds"),
        ("POST /runs/switch", b'{"model": "os:abort"}', 400, "on the server"),
        (
            "POST /broker/move",
            b'{"broker": "embedded", "broker_ca": "a.pem"}',
            400,
            "broker_ca",
        ),
        ("POST /devices/enroll", b'{"names": ["../x"]}', 400, "cannot name a device"),
        ("POST /incidents/blame", b'{"flows": "fleet/fleet.db"}', 400, "Expected `object`"),
        ("POST /incidents/blame", b'{"flows": {"name": "../a.log", "text": "?"}}', 400, "../a.log"),
        ("POST /models/promote", b"", 409, "no model is held"),
        ("GET /devices?limit=1001", b"", 400, "<= 1000"),
        ("GET /devices?offset=-1", b"", 400, ">= 0"),
        ("GET /requests/99", b"", 404, "no request 99"),
        (f"GET /runs/{2**64}", b"", 400, "openapi.json"),
        ("GET /nothing", b"", 404, "not found"),
        ("GET /requests/forget", b"", 405, "not allowed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_explained_and_changes_nothing(trained, call, body, status, words):
    operator, (method, path) = trained.client("operator"), call.split()
    before = operator.get("/api/v1/changes").json()

    answer = operator.request(method, f"/api/v1{path}", content=body)

    assert answer.status_code == status
    assert words in answer.json()["message"]
    assert operator.get("/api/v1/changes").json() == before


def test_an_erased_address_is_in_no_record_and_no_log(trained):
    operator, address = trained.client("operator"), "198.51.100.77"
    body, key = {"addresses": [address], "reference": "case 7"}, {"Idempotency-Key": "1"}
    assert operator.post("/api/v1/requests/forget", json={"devices": [address]}).is_error

    filed = [operator.post("/api/v1/requests/erase", json=body, headers=key).json() for _ in "12"]
    settled(trained)

    assert filed[0]["number"] == filed[1]["number"] == trained.local.requests()[-1].number
    assert "case 7" in operator.get(f"/api/v1/requests/{filed[0]['number']}/certificate").text
    assert address.encode() not in trained.stored() + trained.shell.logs().encode()


def test_lists_come_in_pages(trained):
    page = trained.client("viewer").get("/api/v1/classes?offset=1&limit=1").json()
    assert ([c["name"] for c in page["items"]], page["total"]) == (
        [trained.local.classes()[1].name],
        3,
    )


def test_an_upload_may_be_packed_and_is_not_kept(trained, tmp_path):
    log = write_log(tmp_path / "a.log", connections(5, "Scan", first=987_654)).read_bytes()
    flows = {"name": "a.log.gz", "base64": base64.b64encode(gzip.compress(log)).decode()}

    found = trained.client("operator").post("/api/v1/incidents/blame", json={"flows": flows}).json()

    assert found["flows"] + found["already_right"] == 5
    assert b"C987654" in log
    assert b"C987654" not in trained.stored() + trained.shell.logs().encode()


def test_a_token_is_shown_once_and_ends_when_revoked(trained):
    shell = trained.shell
    (token,) = shell.json("rescind token add night-shift --role viewer --dir fleet").values()
    client = trained.client(token)
    assert client.get("/api/v1/status").status_code == 200
    listed = shell.run("rescind token list --dir fleet").stdout
    assert "night-shift" in listed
    assert token.encode() not in trained.stored() + (listed + shell.logs()).encode()

    shell.run("rescind token revoke night-shift --dir fleet")

    assert client.get("/api/v1/status").status_code == 401
    last = trained.client("viewer").get("/api/v1/changes?limit=2").json()["items"]
    assert [(c["action"], c["author"]["role"]) for c in last] == [
        ("revoke_token", "owner"),
        ("add_token", "owner"),
    ]


def test_a_probe_needs_no_token_but_the_metrics_do(trained):
    stranger, viewer = trained.client(), trained.client("viewer")
    assert stranger.get("/health").json() == {"healthy": True}
    assert viewer.get("/health").json() == {"healthy": True, "troubles": []}
    assert stranger.get("/metrics").status_code == 401
    assert 'rescind_devices{state="active"} 2.0' in viewer.get("/metrics").text
