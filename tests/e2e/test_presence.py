"""Who is online, packets that are too large, and one order for a thousand gateways."""

import sys
from contextlib import closing
from pathlib import Path

import pytest

from coordinator import Coordinator
from coordinator.fleet.embedded_broker import free_address
from coordinator.store.folder import Store
from edge_sdk import Device
from edge_sdk.store.folder import DeviceStore
from protocol.transport.broker import Node
from protocol.transport.link import GONE
from protocol.transport.mqtt import MqttLink
from protocol.wire.topics import COORDINATOR
from tests.e2e.processes import serve, until

ROOT = Path(__file__).parents[2]


def test_a_will_that_the_broker_forged_is_only_a_hint(tmp_path, mosquitto, monkeypatch):
    monkeypatch.setattr("coordinator.fleet.roster._DOUBT_SECONDS", 2.0)
    with Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker=mosquitto) as fleet:
        tickets = fleet.enroll("stays", "stops", into=tmp_path)
        stays, stops = (Device.join(ticket, tmp_path / ticket.stem) for ticket in tickets)
        topics = Store(tmp_path / "fleet").config.fleet.topics
        with stays, closing(MqttLink(mosquitto, "forger", "nothing")) as forger:
            with stops:
                until(lambda: fleet.status().online == 2, "both")
                forger.publish(topics.route("stays", COORDINATOR), GONE)
                until(lambda: not forger.is_sending, "the broker")
            until(lambda: fleet.status().online < 2, "the stop to show")

            assert [device.name for device in fleet.devices() if device.online] == ["stays"]


@pytest.mark.long
def test_both_doctors_find_a_broker_that_drops_large_packets(shell, start_mosquitto, tmp_path):
    host, port = Node.parse(url := free_address()).address
    (tmp_path / "small.conf").write_text(
        f"listener {port} {host}\nallow_anonymous true\nmessage_size_limit 8000\n"
    )
    start_mosquitto("small.conf", url)
    with Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker=url) as fleet:
        (ticket,) = fleet.enroll("north", into=tmp_path)
        with Device.join(ticket, tmp_path / "north") as device:
            until(lambda: fleet.status().online, "the device")
            for found in (device.doctor(timeout=3), fleet.doctor()):
                assert [each.link for each in found if each.verdict == "broken"] == ["size"]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_an_order_reaches_1000_gateways_through_absence_and_kills(shell, mosquitto, tmp_path):
    def start(some):
        agents = f"{sys.executable} -m tests.e2e.gateways --idle {' '.join(some)}"
        return shell.start(f"env PYTHONPATH={ROOT} {agents}")

    def applied():
        return fleet.orders().policies[0].applied

    fleet = Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker=mosquitto)
    names = [f"d{number}" for number in range(1000)]
    fleet.enroll(*names, into=tmp_path)
    service, batches, processes = serve(shell), [names[n::20] for n in range(20)], []
    for some in batches:  # one after another, since joining is not what is tested
        processes.append(start(some))
        until(
            lambda some=some: all((tmp_path / n / "device/model.rescind").exists() for n in some),
            "models",
        )
    for process in processes[:2]:
        process.kill()
    until(lambda: fleet.status().online == 900, "a tenth to be offline", every=2)

    fleet.limit(bytes_per_day=123_456_789)
    until(applied, "the first to apply it")
    for process in (service, processes[2]):
        process.kill()
        process.wait()
    serve(shell)
    start(batches[2])
    until(lambda: applied() == 900, "all that are there", every=2)
    assert set(fleet.orders().policies[0].waiting) == {*batches[0], *batches[1]}
    for some in batches[:2]:
        start(some)
    until(lambda: applied() == 1000, "the others", every=2)

    for name in names:
        with closing((device := DeviceStore(tmp_path / name / "device")).database):
            assert device.limits.bytes_per_day == 123_456_789
