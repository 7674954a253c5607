"""What lies on the way to someone else's broker: proxies, ALPN, queries, logins and authorities."""

import getpass
import os
import select
import shutil
import socket
import socketserver
import ssl
import threading
from base64 import b64encode
from contextlib import closing
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest
from cryptography import x509

from benchmarks.processes import listens
from coordinator.fleet.embedded_broker import free_address
from edge_sdk import Device
from edge_sdk.store.folder import DeviceStore
from protocol.errors import InvalidInput
from protocol.transport.broker import Access, Node
from protocol.transport.mqtt import ECHO, MqttLink, Unreachable
from tests.e2e.processes import until
from tests.metered_broker import metered_broker
from tests.site_authority import certify_localhost
from tests.support import require


class WebHandler(BaseHTTPRequestHandler):
    """A proxy with a login, which leads to 127.0.0.1 whatever host is asked for."""

    def do_CONNECT(self):
        self.server.asked.append(self.path)
        if self.headers["Proxy-Authorization"] != f"Basic {b64encode(b'gw:p@ss').decode()}":
            return self.send_error(407)
        with socket.create_connection(("127.0.0.1", int(self.path.split(":")[1]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(other, [], [])[0][0]).recv(2**16):
                other[source].sendall(data)

    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_error(403)


@pytest.fixture
def web(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), WebHandler) as server:
        server.daemon_threads, server.asked = True, []
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(tmp_path):
    """A broker with a certificate for `localhost`, and what a member needs to trust it."""
    certify_localhost(tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "site.pem", tmp_path / "site.key")
    tls.set_alpn_protocols(["x-amzn-mqtt-ca"])
    with metered_broker(tls) as broker:
        broker.by_name = broker.url.replace("127.0.0.1", "localhost")
        broker.access = Access((tmp_path / "site-ca.pem").read_text())
        yield broker


def echoes(url, access=Access()):  # noqa: B008 (it is immutable)
    with closing(MqttLink(url, os.urandom(4).hex(), "topic", lambda: access)) as link:
        link.publish("topic", ECHO)
        return until(lambda: link.echoed == len(ECHO), "the echo")


def refusal(url, access=Access()):  # noqa: B008
    with pytest.raises(Unreachable) as refused:
        echoes(url, access)
    return str(refused.value)


def test_alpn_is_offered_when_the_address_names_it(site):
    assert echoes(f"{site.by_name}?alpn=x-amzn-mqtt-ca", site.access)
    assert echoes(site.by_name, site.access)
    assert (site.counts["ALPN x-amzn-mqtt-ca"], site.counts["ALPN None"]) == (1, 1)


def test_a_certificate_that_is_not_trusted_gets_advice_about_the_broker(site):
    assert "certified for the name in its address" in refusal(site.url, site.access)
    assert "--broker-ca" in refusal(site.by_name)


def test_a_websockets_query_reaches_the_server(web):
    assert "path and query" in refusal(f"ws://{web.address}/in?token=a%2Bb,c&rate=50")
    assert web.asked == ["/in?token=a%2Bb,c"]


def test_tls_runs_end_to_end_through_a_proxy(site, web, monkeypatch):
    monkeypatch.setenv("mqtt_proxy", f"http://gw:p%40ss@{web.address}")
    assert echoes(site.by_name, site.access)
    assert web.asked == [site.by_name.removeprefix("mqtts://")]

    monkeypatch.setenv("no_proxy", "localhost")
    assert echoes(site.by_name, site.access)
    assert len(web.asked) == 1


@pytest.mark.parametrize(
    ("proxy", "cause"),
    [("http://gw:secret@{}", "407"), ("socks5://gw:secret@{}", "http://HOST:PORT")],
)
def test_a_proxy_that_fails_is_named_without_its_password(site, web, monkeypatch, proxy, cause):
    monkeypatch.setenv("MQTT_PROXY", proxy.format(web.address))
    error = refusal(site.by_name, site.access)
    assert ("mqtt_proxy" in error, cause in error, "secret" in error) == (True, True, False)


def test_the_webs_proxy_is_tried_first_but_never_for_this_machine(site, web, monkeypatch):
    monkeypatch.setenv("https_proxy", web.address)  # without the login, so it refuses
    assert (echoes(site.by_name, site.access), len(web.asked)) == (True, 0)

    monkeypatch.setattr(Node, "loopback", False)
    assert (echoes(site.by_name, site.access), len(web.asked)) == (True, 1)


@pytest.mark.parametrize("password", ["", "both"])
def test_members_show_a_user_name_with_their_certificate(found, start_mosquitto, shell, password):
    certify_localhost(shell.folder)
    port = Node.parse(free_address()).port
    url = f"mqtts://localhost:{port}" + "?certify=yes" * bool(password)
    fleet = found(url, broker_ca="site-ca.pem", broker_user="ops", broker_password=password)
    with pytest.raises(InvalidInput, match="password"):
        fleet.enroll("north", broker_password="" if password else "unwanted")
    fleet.enroll("north", broker_user="gw-17", broker_password=password)
    Path("site.acl").write_text(fleet.acl())
    Path("passwords").write_text(f"ops:{password}\ngw-17:{password}\n")
    if password:
        shell.run("mosquitto_passwd -U passwords")
    # The ACL goes by the name that a client states, so a certificate alone will not do.
    Path("site.conf").write_text(
        f"user {getpass.getuser()}\nlistener {port} 127.0.0.1\nacl_file site.acl\n"
        "certfile site.pem\nkeyfile site.key\n"
        "cafile fleet/broker/ca.pem\nrequire_certificate true\n"
        + ("password_file passwords\n" if password else "allow_anonymous true\n")
    )
    start_mosquitto("site.conf", url)

    with fleet:
        assert Device.join("north.ticket", "north").status().model

    shown = x509.load_pem_x509_certificate(DeviceStore(Path("north")).access().certificate.encode())
    assert shown.subject.rfc4514_string() == "CN=gw-17"


def test_a_prefix_with_a_dot_works_on_nats(found, shell):
    require(shutil.which("nats-server"), "nats-server")
    url = free_address()
    Path("nats.conf").write_text(
        'server_name: one\nlisten: "127.0.0.1:-1"\njetstream { store_dir: nats }\n'
        f'mqtt {{ listen: "127.0.0.1:{Node.parse(url).port}" }}\n'
    )
    shell.start("nats-server -c nats.conf")
    until(lambda: listens(url), "NATS")

    with found(url, topic_prefix="example.org/v1.2") as fleet:
        (ticket,) = fleet.enroll("north")
        assert Device.join(ticket, "north").status().model
