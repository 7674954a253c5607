"""The web server's process: its port, its TLS, its life, and clients that misbehave."""

import socket
import ssl
import subprocess
import threading
import time
from base64 import b64decode
from contextlib import ExitStack, closing

import httpx
import psutil
import pytest
import uvicorn
from starlette.responses import Response

from coordinator import Coordinator
from coordinator.client import Client
from coordinator.operations.removal import Forget
from coordinator.server import limits
from coordinator.server.hosting import Listener
from coordinator.store.folder import Store
from edge_sdk import Device
from protocol.errors import InvalidInput
from tests.e2e.processes import Shell, serve, until
from tests.hosting.fleet import served

pytestmark = pytest.mark.xdist_group("hosting")


def ports(process):
    family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
    found = (each for member in family for each in member.net_connections())
    return {each.laddr.port for each in found if each.status == psutil.CONN_LISTEN}


def certify(folder):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 "
        "-subj /CN=console -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)


def test_without_http_no_new_port_is_opened(tmp_path):
    fleet = Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker="embedded")
    with closing(Shell(tmp_path)) as shell:
        process = serve(shell)
        assert ports(process) == {httpx.URL(fleet.status().broker).port}
        assert psutil.Process(process.pid).children() == []


@pytest.mark.parametrize(
    ("address", "certificate", "words"),
    [
        ("0.0.0.0:8470", None, "in the clear"),
        ("[::]:8470", None, "in the clear"),
        ("fleet.invalid:8470", None, "in the clear"),
        ("8470", None, "not HOST:PORT"),
        ("127.0.0.1:99999", None, "not HOST:PORT"),
        ("http://127.0.0.1:8470", None, "not HOST:PORT"),
        ("127.0.0.1:8470", __file__, "cannot use"),
    ],
)
def test_an_unsafe_or_wrong_address_is_refused(address, certificate, words):
    with pytest.raises(InvalidInput, match=words):
        Listener.of(address, certificate, None, behind_proxy=False)


def test_a_proxy_or_tls_allows_any_address(tmp_path):
    certify(tmp_path)
    assert Listener.of("0.0.0.0:8470", None, None, behind_proxy=True).host == "0.0.0.0"
    assert Listener.of("[::]:1", tmp_path / "cert.pem", tmp_path / "key.pem", False).host == "::"


def test_tls_takes_a_renewed_certificate_as_it_runs(tmp_path):
    def is_trusted():
        trust = ssl.create_default_context(cafile=tmp_path / "cert.pem")
        try:
            return fleet.client(verify=trust).get("/health").is_success
        except httpx.ConnectError:
            return False

    certify(tmp_path)
    with served(tmp_path, "--tls-cert cert.pem --tls-key key.pem") as fleet:
        assert "CERTIFICATE_VERIFY_FAILED" in fleet.shell.refusal(fleet.line("status"))
        assert fleet.shell.json(f"SSL_CERT_FILE=cert.pem {fleet.line('status')}")["serving"]
        certify(tmp_path)
        until(is_trusted, "the new certificate")


def test_it_is_started_again_and_ends_with_the_service_and_repeats_outlive_both(tmp_path):
    def train(**headers):
        return fleet.client("operator").post("/api/v1/runs/train", headers=headers).json()["number"]

    key = {"Idempotency-Key": "monday"}
    with served(tmp_path) as fleet:
        assert train(**key) == 1
        (first,) = psutil.Process(fleet.process.pid).children()
        assert first.nice() > psutil.Process(fleet.process.pid).nice()
        first.kill()
        assert fleet.client().get("/health").is_success

        (second,) = psutil.Process(fleet.process.pid).children()
        fleet.process.kill()
        until(lambda: not second.is_running() or second.status() == "zombie", "its end")
        fleet.start(f"--http {httpx.URL(fleet.url).netloc.decode()}")

        assert train(**key) == 1
        (third,) = psutil.Process(fleet.process.pid).children()
        assert fleet.shell.stop(fleet.process) == [0]
        assert not third.is_running()


def test_viewers_take_no_lock_that_the_service_needs(trained):
    viewer, database = trained.client("viewer"), Store(trained.folder / "fleet").database
    with closing(database), database.transaction():
        for path in ("/api/v1/status", "/api/v1/report", "/api/v1/devices", "/metrics"):
            assert viewer.get(path, timeout=30).is_success


@pytest.mark.long
def test_silent_and_slow_clients_are_dropped_while_a_removal_goes_on(trained):
    address, token = httpx.URL(trained.url), trained.tokens["operator"]
    head = f"POST /api/v1/runs/train HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n"
    beginnings = ["", "GET /hea", f"{head}Content-Length: 99\r\n\r\n{{"] * 30
    trained.local.enroll("leaver", into=trained.folder)
    with ExitStack() as stack:
        crowd = [
            stack.enter_context(socket.create_connection((address.host, address.port), 60))
            for _ in beginnings
        ]
        for client, beginning in zip(crowd, beginnings, strict=True):
            client.sendall(beginning.encode())

        assert Client(trained.url, token).complete(Forget(["leaver"])).receipt

        assert [client.recv(12) for client in crowd] == [b"", b"", b"HTTP/1.1 408"] * 30


@pytest.mark.parametrize(
    "setting", ["NO_PROXY=fd00::/8", "ALL_PROXY=socks5://127.0.0.1:9", "https_proxy=127.0.0.1:9"]
)
def test_a_client_can_be_made_under_ordinary_proxy_settings(monkeypatch, setting):
    monkeypatch.setenv(*setting.split("="))

    assert Client("https://fleet.invalid", "rescind_token").largest_page


def test_behind_a_proxy_nothing_leads_to_plain_http_and_a_port_is_no_new_client(tmp_path):
    with served(tmp_path, "--behind-proxy") as fleet:
        operator, huge = fleet.client("operator"), "9" * 5000
        paths = ["/api/v1/status/", "/sites/", f"/api/v1/requests/{huge}", f"/requests/{huge}"]
        assert [operator.get(path).status_code for path in paths] == [404] * 4

        guesses = [
            fleet.client(f"wrong{n}").get(
                "/api/v1/status", headers={"X-Forwarded-For": f"192.0.2.1:{n}"}
            )
            for n in range(12)
        ]
        assert guesses[-1].status_code == 429

        enroll = {"json": {"names": ["shop"]}, "headers": {"Idempotency-Key": "lost"}}
        _, again = (operator.post("/api/v1/devices/enroll", **enroll) for _ in range(2))
        (ticket := tmp_path / "shop.ticket").write_bytes(b64decode(again.json()["shop"]))
        assert Device.join(ticket, tmp_path / "shop").status().name == "shop"


def test_over_tls_a_slow_download_goes_on_and_a_silent_client_is_dropped(tmp_path, monkeypatch):
    certify(tmp_path)
    monkeypatch.setattr(limits, "TIMEOUT_SECONDS", 1.0)
    size, listening = 2**25, socket.create_server(("127.0.0.1", 0))
    config = uvicorn.Config(
        Response(bytes(size)), http=limits.TimedProtocol, lifespan="off", log_config=None,
        loop="coordinator.server.limits:TimedLoop", timeout_keep_alive=1,
        ssl_certfile=tmp_path / "cert.pem", ssl_keyfile=tmp_path / "key.pem",
    )  # fmt: skip
    server, address = uvicorn.Server(config), listening.getsockname()
    (thread := threading.Thread(target=server.run, args=[[listening]])).start()
    trusting = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    try:
        with (
            socket.create_connection(address, timeout=30) as silent,
            httpx.stream(
                "GET", f"https://127.0.0.1:{address[1]}", verify=trusting, trust_env=False
            ) as answer,
        ):
            pieces = (time.sleep(0.01) or len(each) for each in answer.iter_raw(2**16))
            assert sum(pieces) == size
            assert silent.recv(1) == b""
    finally:
        server.should_exit = True
        thread.join()
