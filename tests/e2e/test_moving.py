"""A fleet changes its broker and its key, with real brokers, and loses no device."""

import getpass
import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest

from coordinator import RescindError
from coordinator.fleet.embedded_broker import free_address
from coordinator.store.folder import Store
from edge_sdk import Device
from edge_sdk.agent import moving
from edge_sdk.store.folder import DeviceStore
from protocol.transport.broker import Node
from tests.e2e.processes import serve, until
from tests.support import require

LOGINS = {"north": ("gw-1", "first, secret"), "south": ("gw-2", "second")}


@pytest.fixture
def running(found):
    """running(broker) serves a fleet in which `north` runs, and `south` has joined and is off."""
    with ExitStack() as stack:

        def start(broker, before=lambda: None):
            fleet = found(broker)
            before()
            stack.enter_context(fleet)
            north, south = (Device.join(t, t.stem) for t in fleet.enroll("north", "south"))
            stack.enter_context(north)
            stack.callback(south.stop)
            return fleet, north, south

        yield start


@pytest.fixture
def with_passwords(start_mosquitto, shell):
    require(shutil.which("mosquitto_passwd"), "mosquitto_passwd")
    url, logins = free_address(), [("ops", "third"), *LOGINS.values()]
    Path(shell.folder, "passwords").write_text("".join(f"{u}:{p}\n" for u, p in logins))
    shell.run("mosquitto_passwd -U passwords")
    Path(shell.folder, "site.conf").write_text(
        f"listener {Node.parse(url).port} 127.0.0.1\nuser {getpass.getuser()}\n"
        "password_file passwords\nset_tcp_nodelay true\n"
    )
    start_mosquitto("site.conf", url)
    return url


def own_address():
    return free_address().replace("mqtt:", "mqtts:")


def await_waiting(fleet, *names):
    def waiting():
        return list(move.waiting) if (move := fleet.status().move) else []

    until(lambda: waiting() == list(names), f"only {names} to be left")
    if not names:
        until(lambda: fleet.status().move is None, "the move to end")


def assert_in_touch(fleet, broker, *devices):
    """Also after a restart, and so with nothing but what they have stored."""
    for device in devices:
        device.stop()
        device.start()
    version = fleet.limit_false_alarms(None).version
    for device in devices:
        until(lambda: device.status().model == version, "the next model")  # noqa: B023
        assert device.status().broker == broker


def test_a_trial_fleet_moves_to_a_broker_of_its_own(running, start_mosquitto, shell):
    fleet, north, south = running("embedded")
    old, new = fleet.status().broker, own_address()

    said = shell.run(f"rescind move-broker {new} --dir fleet").stdout
    assert "mosquitto -c fleet/broker/mosquitto.conf" in said
    assert until(lambda: fleet.status().outage, "the outage").stage == "TCP"
    assert not Store(Path("fleet")).members["north"].pending.is_told

    start_mosquitto("fleet/broker/mosquitto.conf", new)
    await_waiting(fleet, "south")
    printed = shell.run("rescind status --dir fleet").stdout
    assert f"keep {old} running" in printed
    assert "Still at the old broker: south" in printed
    assert_in_touch(fleet, new, north)
    south.start()
    await_waiting(fleet)

    assert_in_touch(fleet, new, north, south)
    held = DeviceStore(Path("north")).access()
    assert held.certificate == Store(Path("fleet")).members["north"].certificate
    assert held.key.encode() not in b"".join(
        p.read_bytes() for p in Path("fleet").glob("fleet.db*")
    )


def test_its_own_broker_changes_its_port(running, start_mosquitto, shell, monkeypatch):
    monkeypatch.setattr(moving, "_FIRST_PAUSE", 0.5)
    old, new, brokers = own_address(), own_address(), []
    fleet, north, _ = running(
        old, lambda: brokers.append(start_mosquitto("fleet/broker/mosquitto.conf", old))
    )

    fleet.move_broker(new)
    assert new in until(lambda: fleet.status().move.waiting["north"], "north's failure")
    assert north.status().broker == old
    shell.stop(*brokers)
    start_mosquitto("fleet/broker/mosquitto.conf", new)
    await_waiting(fleet, "south")

    assert shell.json("rescind move-broker --finish --dir fleet")["waiting"] == {"south": ""}
    assert str(Node.parse(old).port) not in Path("fleet/broker/mosquitto.conf").read_text()
    assert_in_touch(fleet, new, north)


def test_passwords_there_and_back(running, mosquitto, with_passwords, shell):
    fleet, north, south = running(mosquitto)
    Path("ops").write_text("third\n")
    Path("logins.csv").write_text('Device,User,Password\r\n\r\nnorth,gw-1,"first, secret"\r\n')
    move = f"rescind move-broker {with_passwords} --broker-user ops --broker-password-file ops"
    assert "needs a login for south" in shell.refusal(f"{move} --logins logins.csv --dir fleet")
    assert fleet.status().broker == mosquitto

    fleet.move_broker(with_passwords, broker_user="ops", broker_password="third", logins=LOGINS)
    south.start()
    await_waiting(fleet)
    south.stop()

    fleet.move_broker(mosquitto)
    await_waiting(fleet, "south")
    with pytest.raises(RescindError, match="a move is under way"):
        fleet.move_broker(free_address())
    assert list(fleet.cancel_move().waiting) == ["north"]
    await_waiting(fleet)
    assert_in_touch(fleet, with_passwords, north, south)


def test_a_device_falls_back_from_a_broker_at_which_nobody_answers(running, mosquitto, monkeypatch):
    monkeypatch.setattr(moving, "_TRIAL_SECONDS", 1.0)
    monkeypatch.setattr(moving, "_FIRST_PAUSE", 600)
    fleet, north, _ = running("embedded")
    old, store = fleet.status().broker, Store(Path("fleet"))
    # As if its name led the device to another machine.
    order = moving.Mover._destination
    monkeypatch.setattr(
        moving.Mover, "_destination", lambda *a: moving.replace(order(*a), broker=mosquitto)
    )

    fleet.move_broker("embedded")

    assert "did not answer there" in until(
        lambda: store.members["north"].pending.failure, "its word"
    )
    version = fleet.limit_false_alarms(None).version
    until(lambda: north.status().model == version, "a model over the old broker")
    assert north.status().broker == old


@pytest.mark.long
def test_no_device_is_lost_to_a_kill_in_the_middle_of_both(
    found, mosquitto, start_mosquitto, shell
):
    fleet, new = found(mosquitto), own_address()
    first_key = Path("fleet/coordinator.pub").read_bytes()
    server = serve(shell)
    for ticket in fleet.enroll("north", "south", "east"):
        Device.join(ticket, ticket.stem).add("own.csv")
    agents = {name: shell.start(f"rescind-edge run --dir {name}") for name in ("north", "east")}
    until(
        lambda: (
            fleet.status().online >= 2 and all(d.rows for d in fleet.devices() if d.name in agents)
        ),
        "rows",
    )
    fleet.train()
    earlier = fleet.forget(devices=["east"]).receipt
    (late_ticket,) = fleet.enroll("west")

    fleet.rotate_key()
    fleet.move_broker(new)
    start_mosquitto("fleet/broker/mosquitto.conf", new)
    until(lambda: is_told("north"), "the order")
    for process in (server, agents["north"]):
        process.kill()
        process.wait()

    serve(shell)
    shell.start("rescind-edge run --dir north")
    await_waiting(fleet, "south", "west")
    assert fleet.status().key.waiting == ["south"]
    Device.join(late_ticket, "west")
    for name in ("south", "west"):
        shell.start(f"rescind-edge run --dir {name}")
    await_waiting(fleet)

    assert fleet.status().key.waiting == []
    later = shell.json("rescind-edge withdraw --yes --dir south")
    assert later["forgetting_shown"]
    assert Path("fleet/coordinator.pub").read_bytes() == first_key
    for receipt in (earlier, "fleet/receipts/request-2.json"):
        shell.run(
            f"rescind-edge verify {receipt} --key north/coordinator.pub --model north/model.rescind"
        )
    assert {Device(name).status().broker for name in ("north", "south", "west")} == {new}
    assert "Traceback" not in shell.logs()


def is_told(name):
    return (pending := Store(Path("fleet")).members[name].pending) is None or pending.is_told
