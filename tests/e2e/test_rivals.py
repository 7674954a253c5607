"""Two coordinators of one fleet, as real processes on real brokers."""

import shutil
import signal
import threading
from contextlib import closing
from pathlib import Path

import pytest

from coordinator import Coordinator, RescindError
from coordinator.fleet import single_instance
from coordinator.fleet.embedded_broker import free_address
from coordinator.fleet.split_brain import MARK, SplitBrainGuard
from coordinator.store.folder import Store
from edge_sdk import Device
from protocol.transport.broker import Node
from protocol.transport.session import Session
from tests.e2e.processes import serve, until

REFUSAL = "another coordinator serves this fleet, from "
NOTICE = "a second coordinator of this fleet, from "


class Tap:
    """A client that keeps what arrives on a topic."""

    def __init__(self, url, topic, access):
        self.heard = []
        self.session = Session(Node.parse(url), "tap", topic, lambda *sent: self.heard.append(sent))
        assert self.session.open(access, 10)

    def close(self):
        self.session.close()


@pytest.fixture
def tls(found, start_mosquitto):
    url = free_address().replace("mqtt:", "mqtts:")
    found(url)
    return url, start_mosquitto("fleet/broker/mosquitto.conf", url)


def join(name):
    Device.join(Coordinator("fleet").enroll(name)[0], name)


def start(shell, folder):
    process = shell.start(f"rescind serve --dir {folder}")
    shell.await_output(process, "Serving fleet")
    return process


@pytest.mark.parametrize(
    ("broker", "first", "second"),
    [("tls", "fleet", "restored"), ("plain", "copy", "fleet"), ("embedded", "fleet", "copy")],
)
def test_the_newcomer_stops_before_it_sends_a_device_anything(
    request, found, shell, broker, first, second
):
    if broker == "tls":
        request.getfixturevalue("tls")
    else:
        found(request.getfixturevalue("mosquitto") if broker == "plain" else broker)
    with Coordinator("fleet") as original:
        join("north")
        original.backup("backup")
    shutil.copytree("fleet", "copy")
    Coordinator.restore("backup", "restored", receipts=[])
    fleet, access = Store(Path("fleet")).config.fleet, Device("north")._store.access()
    # The incumbent cannot address north, so any packet for it would be the newcomer's.
    with Store(Path(first)).members.edit("north") as north:
        north.keys = None
    incumbent = start(shell, first)

    with closing(Tap(fleet.broker, fleet.topics.inbox("north"), access)) as tap:
        refusal = shell.refusal(f"rescind serve --dir {second}")
        assert tap.heard == []

    assert REFUSAL + str(Path(first).resolve()) in refusal
    shell.await_output(incumbent, NOTICE + str(Path(second).resolve()))
    assert "out of reach" not in shell.output(incumbent)
    assert shell.stop(incumbent) == [0]


def test_no_restart_is_taken_for_a_rival(tls, shell, start_mosquitto):
    url, broker = tls
    killed = serve(shell)
    killed.kill(), killed.wait()
    again = serve(shell)

    shell.stop(broker)
    start_mosquitto("fleet/broker/mosquitto.conf", url)
    join("north")

    assert shell.stop(again) == [0]
    assert "coordinator of this fleet" not in shell.output(again)


def test_one_that_was_away_gives_way_to_its_replacement(tls, shell):
    shutil.copytree("fleet", "copy")
    away = serve(shell)
    away.send_signal(signal.SIGSTOP)
    replacement = start(shell, "copy")

    away.send_signal(signal.SIGCONT)

    assert away.wait(60) == 1
    assert REFUSAL + str(Path("copy").resolve()) in shell.output(away)
    shell.await_output(replacement, NOTICE)
    assert "out of reach" not in shell.output(replacement)
    assert shell.stop(replacement) == [0]


def test_replayed_or_altered_notes_stop_nobody_and_log_nothing(found, mosquitto, caplog):
    original, store = found(mosquitto), Store(Path("fleet"))
    shutil.copytree("fleet", "copy")
    inbox = store.config.fleet.topics.inbox("coordinator")
    with closing(Tap(mosquitto, inbox, store.credentials.access)) as tap:
        with original:
            with pytest.raises(RescindError, match=REFUSAL):
                Coordinator("copy").start()
            until(lambda: NOTICE in caplog.text, "the notice")
        notes = tap.heard[-3:]  # a call, its answer, and the giving way
        notes += [(topic, packet[:-1] + b"?") for topic, packet in notes] + [(notes[0][0], MARK)]
        caplog.clear()
        done = threading.Event()

        def replay():
            while not done.wait(0.2):
                for note in notes:
                    tap.session.publish(*note)

        threading.Thread(target=replay, daemon=True).start()
        try:
            with original:
                join("north")
        finally:
            done.set()
    assert NOTICE not in caplog.text


def test_of_two_that_start_together_exactly_one_serves(tls):
    shutil.copytree("fleet", "copy")
    stores = [Store(Path(folder)) for folder in ("fleet", "copy")]
    rivals = [SplitBrainGuard(store) for store in stores]
    links = list(map(single_instance.SingleInstanceLink, stores, rivals))
    for link in links:
        link._wanted.set()

    until(lambda: any(each.found for each in rivals), "one to give way")

    (staying,) = [link for link, each in zip(links, rivals, strict=True) if not each.found]
    assert staying.outage is None
    for link in links:
        link.close()


def test_the_later_of_two_stops_even_if_the_broker_holds_both(found, mosquitto, monkeypatch):
    original = found(mosquitto)
    shutil.copytree("fleet", "copy")
    monkeypatch.setattr(single_instance, "_RECALL_SECONDS", 0.5)
    monkeypatch.setattr(SplitBrainGuard, "call", lambda *_, **__: None)  # as across a split cluster
    with original:
        monkeypatch.setattr(
            "protocol.transport.mqtt.Session",
            lambda node, _, *rest: Session(node, "another id", *rest),
        )
        with pytest.raises(RescindError, match=REFUSAL), Coordinator("copy") as copy:
            copy.wait()
        join("north")
