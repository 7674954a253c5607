"""A fleet's own Mosquitto, started from the configuration that `init` wrote."""

import itertools
import shutil
import socket
import ssl
import threading
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from cryptography import x509
from msgspec.structs import replace

from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from coordinator.fleet.embedded_broker import free_address
from coordinator.fleet.pki import broker_files, credentials
from coordinator.fleet.roster import keys_of
from coordinator.store.authority import Authority, expiry
from coordinator.store.folder import Store
from coordinator.store.records import now
from edge_sdk import Device, RescindError
from edge_sdk.store.folder import DeviceStore
from protocol.crypto import certificates
from protocol.transport.link import Connected
from protocol.transport.mqtt import MqttLink, Unreachable
from protocol.wire.ticket import Ticket
from tests.e2e.processes import until
from tests.support import DATASET, SPLIT


class Secured:
    """The devices `north` and `south` have joined. Nobody serves, and no agent runs."""

    def __init__(self, found, start_mosquitto):
        self.url = free_address().replace("mqtt:", "mqtts:")
        self.coordinator = found(self.url)
        self.store = Store(Path("fleet"))
        self.topics, self._links = self.store.config.fleet.topics, []
        self.broker = start_mosquitto("fleet/broker/mosquitto.conf", self.url)
        with self.coordinator:
            for ticket in self.coordinator.enroll("north", "south"):
                Device.join(ticket, ticket.stem)

    def access(self, name):
        if name == "coordinator":
            return self.store.credentials.access
        return DeviceStore(Path(name)).access()

    def connect(self, access, inbox="#"):
        self._links.append(link := MqttLink(self.url, "anyone", inbox, lambda: access))
        assert isinstance(link.receive(5), Connected)
        return link

    def refusal(self, access):
        with pytest.raises(Unreachable) as refused:
            self.connect(access)
        return refused.value.outage.stage

    def close(self):
        for link in self._links:
            link.close()


@pytest.fixture
def tls(found, start_mosquitto):
    with closing(Secured(found, start_mosquitto)) as secured:
        yield secured


def heard(link):
    return list(iter(lambda: link.receive(0.5), None))


def test_a_device_reads_and_writes_only_its_own_topics(tls):
    coordinator = tls.connect(tls.access("coordinator"), tls.topics.inbox("coordinator"))
    north, south = tls.connect(tls.access("north")), tls.connect(tls.access("south"))

    north.publish(tls.topics.route("south", "coordinator"), b"posing as south")
    north.publish(tls.topics.inbox("south"), b"posing as the coordinator")
    north.publish(tls.topics.route("north", "coordinator"), b"from north")
    coordinator.publish(tls.topics.inbox("south"), b"for south")

    assert coordinator.receive(5) == north.receive(5) == b"from north"
    assert south.receive(5) == b"for south"
    # All three asked for one client id, and still none was evicted.
    assert [heard(link) for link in (coordinator, north, south)] == [[], [], []]


def test_a_stranger_gets_no_connection(tls):
    north, key = tls.access("north"), certificates.new_key()
    forged = Authority.create("other", now()).certify_member(
        "north", certificates.public_half(key), now() + timedelta(days=1)
    )

    assert tls.refusal(replace(north, certificate="", key="")) == "TLS"
    assert tls.refusal(replace(north, certificate=forged, key=key)) == "TLS"


def test_a_revoked_device_gets_nothing_even_while_it_is_connected(tls, shell):
    coordinator = tls.connect(tls.access("coordinator"), tls.topics.inbox("coordinator"))
    north, south = tls.connect(tls.access("north")), tls.connect(tls.access("south"))
    ticket = Ticket.from_bytes(Path("north.ticket").read_bytes())
    reloads = shell.output(tls.broker).count("Reloading")

    tls.coordinator.revoke("north")

    assert keys_of(tls.store, "north") is None
    until(lambda: shell.output(tls.broker).count("Reloading") > reloads, "the reload")
    for link, name in ((north, "north"), (south, "south")):
        link.publish(tls.topics.route(name, "coordinator"), f"from {name}".encode())
        coordinator.publish(tls.topics.inbox(name), f"for {name}".encode())
    assert (heard(coordinator), heard(north)) == ([b"from south"], [])
    assert b"for south" in heard(south)
    assert tls.refusal(tls.access("north")) == tls.refusal(ticket.access) == "TLS"
    assert shell.findings("rescind-edge doctor --dir north", status=1)["TLS"] == "broken"


def test_a_replaced_device_gets_in_and_its_old_card_does_not(tls):
    old = tls.access("north")
    shutil.copy("north.ticket", "old.ticket")
    tls.coordinator.revoke("north")

    with tls.coordinator:
        Device.join(*tls.coordinator.enroll("north", replace=True), "again")

    assert Device("again").status().model == "1.1"
    assert tls.refusal(old) == "TLS"
    with pytest.raises(RescindError, match="expired or been replaced"):
        Device.join("old.ticket", "third")


def test_certificates_renew_without_a_restart(tls, monkeypatch):
    def ends():
        served = ssl_certificate(tls)
        held = (tls.access("north").certificate, tls.access("coordinator").certificate, served)
        return [expiry(certificate) for certificate in held]

    before, later = ends(), now() + timedelta(days=400)
    monkeypatch.setattr(credentials, "now", lambda: later)

    with tls.coordinator, Device("north"):
        until(lambda: all(a > b for a, b in zip(ends(), before, strict=True)), "new certificates")

    assert tls.store.credentials.expires == later + credentials.LIFETIME
    assert Path("fleet/broker/crl.pem").read_text() == tls.store.credentials.crl
    tls.connect(tls.access("north"))


def ssl_certificate(tls):
    address = ("127.0.0.1", int(tls.url.rpartition(":")[2]))
    context = tls.access("south").tls()
    with context.wrap_socket(socket.create_connection(address), server_hostname=address[0]) as link:
        return ssl.DER_cert_to_PEM_cert(link.getpeercert(binary_form=True))


def test_a_device_connects_whatever_its_clock_says(tls):
    # A broker's certificate that has expired is what a device with a clock far ahead sees.
    held = tls.store.credentials
    key = certificates.public_half(held.broker_key)
    held.broker_certificate = held.authority.certify_broker(
        ["127.0.0.1"], key, now() - timedelta(1)
    )
    tls.store.credentials = held
    broker_files.refresh(tls.store)
    until(lambda: expiry(ssl_certificate(tls)) < now(), "the reload")

    tls.connect(tls.access("north"))
    assert tls.refusal(replace(tls.access("north"), undated=False)) == "clock"


def test_a_named_broker_listens_for_devices_and_the_coordinator_stays_on_loopback(found):
    assert found("mqtts://fleet.example.org:8884").status().broker.endswith("example.org:8884")

    assert (
        broker_files.coordinators_broker(Store(Path("fleet")).broker_settings)
        == "mqtts://127.0.0.1:8884"
    )
    assert "\nlistener 8884\n" in Path("fleet/broker/mosquitto.conf").read_text()
    served = certificates.certificate(Path("fleet/broker/broker.pem").read_text())
    names = served.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert [str(name.value) for name in names] == ["127.0.0.1", "fleet.example.org"]


def test_a_folder_that_has_moved_gets_a_new_configuration(tls, shell, start_mosquitto):
    shell.stop(tls.broker)
    moved = Coordinator(shutil.copytree("fleet", "our #1 fleet"))
    shutil.rmtree("fleet")
    with pytest.raises(RescindError, match="start it with `mosquitto -c "):
        moved.start()

    start_mosquitto("our #1 fleet/broker/mosquitto.conf", tls.url)

    tls.connect(tls.access("north"))


STARTING = """
import os, pathlib, signal, sys, time

pathlib.Path("/proc/self/comm").write_text("mosquitto")
pathlib.Path(sys.argv[1]).write_text(str(os.getpid()))
print("listening", flush=True)
while not os.path.exists("go-on"):
    time.sleep(0.01)
signal.signal(signal.SIGHUP, lambda *_: sys.exit(0))
while True:
    time.sleep(0.01)
"""


def test_a_broker_that_is_still_starting_is_reloaded_and_not_killed(found, shell, monkeypatch):
    found("mqtts://127.0.0.1:8884")
    Path("starting.py").write_text(STARTING)
    broker = shell.start(f"python starting.py fleet/broker/{broker_files._PID_FILE}")
    shell.await_output(broker, "listening")
    waiting = SimpleNamespace(monotonic=lambda: 0, sleep=lambda _: Path("go-on").touch())
    monkeypatch.setattr(broker_files, "time", waiting)

    broker_files.reload_mosquitto(Store(Path("fleet")))

    assert broker.wait(60) == 0


def test_no_one_else_can_read_a_key(tls):
    files = [path for path in Path().rglob("*") if path.is_file()]
    holders = [path for path in files if b"PRIVATE KEY" in path.read_bytes()]

    assert {"fleet.db", "broker.key", "device.db", "north.ticket"} <= {
        path.name.removesuffix("-wal") for path in holders
    }
    assert [path for path in holders if path.stat().st_mode & 0o077] == []
    ticket = Ticket.from_bytes(Path("north.ticket").read_bytes())
    assert ticket.access.key != tls.access("north").key


def test_a_device_that_floods_does_not_stall_another(tls):
    flooder, done = tls.connect(tls.access("south"), tls.topics.inbox("south")), threading.Event()
    Device("north").add(write_flows(Path("north.csv"), DATASET.schema, SPLIT.devices[0]))

    def flood():
        for _ in itertools.takewhile(lambda _: not done.is_set(), range(2_000_000)):
            flooder.publish(tls.topics.route("south", "coordinator"), bytes(1000))

    with tls.coordinator as fleet, Device("north"), ExitStack() as stack:
        stack.callback(done.set)
        (flooding := threading.Thread(target=flood, daemon=True)).start()
        until(lambda: fleet.status().dropped_messages.get("too frequent"), "the limit")
        until(lambda: fleet.devices()[0].rows, "north's rows")
        assert fleet.train().state == "published"
        assert flooding.is_alive()


def test_a_cloned_card_is_noticed_and_named(tls, shell):
    shutil.copytree("north", "clone")

    with tls.coordinator, Device("north"), Device("clone"), Device("south"):
        twins = until(lambda: tls.coordinator.status().twins, "the clone to be noticed")
        found = {finding.link: finding.verdict for finding in tls.coordinator.doctor()}

    assert (list(twins), len(set(twins["north"]))) == (["north"], 2)
    assert found["identity"] == "broken"
