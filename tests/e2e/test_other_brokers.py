"""A broker that someone else runs, and `doctor` on each link that can break there."""

import getpass
import shutil
from datetime import timedelta
from pathlib import Path

import pytest
from msgspec.structs import replace

from coordinator.data.dataset import write_flows
from coordinator.fleet.embedded_broker import free_address
from coordinator.store.authority import Authority
from coordinator.store.records import now
from edge_sdk import Device
from edge_sdk.store.folder import DeviceStore
from protocol.crypto import certificates
from protocol.transport.broker import Node
from tests.e2e.processes import until
from tests.support import DATASET, SPLIT, require

PASSWORDS = {"ops": "p@ss word#1", "gw-17": "gänse"}


def certify_broker():
    authority, key = Authority.create("the site's", now()), certificates.new_key()
    public, expires = certificates.public_half(key), now() + timedelta(days=1)
    Path("site-ca.pem").write_text(authority.certificate)
    Path("site.pem").write_text(authority.certify_broker(["127.0.0.1"], public, expires))
    Path("site.key").write_text(key)


@pytest.fixture
def site(found, start_mosquitto, shell):
    """A fleet behind WebSockets, passwords and a topic prefix, whose device `north` has joined."""
    require(shutil.which("mosquitto_passwd"), "mosquitto_passwd")
    url = free_address().replace("mqtt:", "wss:") + "/mqtt"
    certify_broker()
    Path("passwords").write_text("".join(f"{user}:{text}\n" for user, text in PASSWORDS.items()))
    shell.run("mosquitto_passwd -U passwords")
    Path("north.password").write_text(PASSWORDS["gw-17"] + "\r\n", encoding="utf-8-sig")
    coordinator = found(
        url, broker_ca="site-ca.pem", broker_user="ops", broker_password=PASSWORDS["ops"],
        topic_prefix="plant/7/ids",
    )  # fmt: skip
    shell.run(
        "rescind enroll north --broker-user gw-17 --broker-password-file north.password --dir fleet"
    )
    Path("site.acl").write_text(coordinator.acl())
    # Mosquitto 2.0 does not start with WebSockets alone.
    Path("site.conf").write_text(
        f"user {getpass.getuser()}\npassword_file passwords\nacl_file site.acl\n"
        f"listener {Node.parse(free_address()).port} 127.0.0.1\n"
        f"listener {Node.parse(url).port} 127.0.0.1\nsocket_domain ipv4\nprotocol websockets\n"
        "certfile site.pem\nkeyfile site.key\n"
    )
    coordinator.broker = start_mosquitto("site.conf", url)
    with coordinator:
        Device.join("north.ticket", "north")
    return coordinator


def broken(party):
    timeout = {"timeout": 1} if isinstance(party, Device) else {}
    links = (finding.link for finding in party.doctor(**timeout) if finding.verdict == "broken")
    return [link for link in links if link != "agent"]  # none runs in these tests


def test_a_fleet_trains_and_forgets_there(site, shell):
    Device("north").add(write_flows(Path("north.csv"), DATASET.schema, SPLIT.devices[0]))

    with site, Device("north") as north:
        until(lambda: site.devices()[0].rows, "its rows")
        assert site.train().state == "published"
        served = shell.findings("rescind doctor --dir fleet")
        links = shell.findings("rescind-edge doctor --dir north")
        assert north.withdraw(timeout=60).exists()

    assert (served.pop("detection"), links.pop("detection")) == ("warning", "warning")
    assert set(served.values()) == {"ok"}
    stages = ["disk", "DNS", "TCP", "TLS", "login", "ACL", "size"]
    stages += ["coordinator", "clock", "version", "agent"]
    assert list(links.items()) == [(stage, "ok") for stage in stages]
    assert PASSWORDS["ops"] not in Path("north.ticket").read_text()


def test_doctor_names_each_broken_link(site, shell):
    north, store = Device("north"), DeviceStore(Path("north"))
    access = store.access()
    assert (broken(north), broken(site)) == (["coordinator"], ["service"])

    for link, change in (
        ("login", {"password": "wrong"}),
        ("TLS", {"authority": Authority.create("another", now()).certificate}),
    ):
        store.accesses["access"] = replace(access, **change)
        assert broken(north) == [link]
    store.accesses["access"] = access

    Path("site.acl").write_text("user nobody\ntopic readwrite elsewhere/#\n")
    shell.run(f"kill -HUP {site.broker.pid}")
    shell.await_output(site.broker, "Reloading")
    assert (broken(north), broken(site)) == (["ACL"], ["ACL", "service"])

    shell.stop(site.broker)
    assert (broken(north), broken(site)) == (["TCP"], ["TCP", "service"])
