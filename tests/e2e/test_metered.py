"""Brokers that drop what comes too fast, as AWS IoT does."""

import json
import signal
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest

from benchmarks.proxy import Line, proxy
from coordinator import Coordinator
from coordinator.fleet.embedded_broker import free_address
from coordinator.store.folder import Store
from protocol.transport import outages, session
from protocol.transport.broker import Node
from protocol.transport.link import MAX_PACKET, Connected
from protocol.transport.mqtt import MqttLink
from tests.e2e.processes import serve, until
from tests.metered_broker import metered_broker

ROOT = Path(__file__).parents[2]


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield opened


@pytest.fixture
def connect(stack, monkeypatch):
    monkeypatch.setattr(session, "_TICK", 0.1)

    def connected(url):
        link = stack.enter_context(closing(MqttLink(url, "sender", "inbox")))
        assert isinstance(link.receive(0), Connected)
        return link

    return connected


def send(link, packets, size=1):
    for _ in range(packets):
        link.publish("elsewhere", bytes(size))
    until(lambda: not link.is_sending, "the broker")


def test_a_stated_rate_is_kept(stack, connect):
    broker = stack.enter_context(metered_broker())
    send(connect(f"{broker.url}?rate=100"), 130)
    assert broker.counts == {"connections": 1}


@pytest.mark.parametrize("limits", [{}, {"hangs_up": True}, {"rate": 30}], ids=str)
def test_a_rate_that_nobody_stated_is_learnt(stack, connect, limits, caplog):
    broker = stack.enter_context(metered_broker(**limits))
    link, discarded = connect(broker.url), [0]

    for _ in range(5):
        send(link, 2 * broker.rate)
        discarded.append(broker.counts["discarded inbound"])
        if discarded[-1] == discarded[-2]:
            break
        assert isinstance(link.receive(60), Connected)

    assert 0 < discarded[-2] == discarded[-1]
    assert (link.outage, "now keeping under" in caplog.text) == (None, True)


def test_a_slow_link_is_not_taken_for_one_that_drops(connect, mosquitto, stack):
    link = connect(stack.enter_context(proxy(mosquitto, Line(round_trip=0.2, up=500_000))))
    send(link, 2, size=MAX_PACKET)  # each takes 15 ticks
    assert (link.outage, link.receive(0)) == (None, None)


def test_a_broker_that_falls_silent_is_left(connect, mosquitto, monkeypatch):
    monkeypatch.setattr(session, "_TICKS_OF_SILENCE", 5)
    link = connect(mosquitto)
    (broker,) = [child for child in psutil.Process().children() if child.name() == "mosquitto"]
    broker.send_signal(signal.SIGSTOP)

    send(link, 1)
    assert until(lambda: link.outage, "the outage") == outages.SILENCE


def health(port):
    try:
        answer = build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health")
    except HTTPError as error:
        answer = error
    with answer:
        return answer.status, json.load(answer)["troubles"]


def test_health_is_red_until_the_broker_takes_packets_again(stack, found, monkeypatch):
    monkeypatch.setattr(session, "_TICK", 0.1)
    monkeypatch.setattr("coordinator.fleet.single_instance._RECALL_SECONDS", 0.5)
    broker, port = stack.enter_context(metered_broker()), Node.parse(free_address()).port
    found(broker.url)
    stack.enter_context(Coordinator("fleet", metrics_port=port))
    assert health(port) == (200, [])

    broker.rate, before = 0, broker.counts["connections"]
    until(lambda: health(port)[0] == 503, "the alarm")
    seen = set()
    until(lambda: seen.add(health(port)[0]) or broker.counts["connections"] > before + 2, "retries")
    assert seen == {503}
    assert health(port)[1] == [f"the broker: {outages.DROPS.detail}"]

    broker.rate = 100
    until(lambda: health(port) == (200, []), "the all-clear")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_300_devices_finish_a_round_within_the_limits_of_aws(stack, shell, tmp_path):
    """Real agents, and an address that says nothing of a limit."""
    broker = stack.enter_context(metered_broker())
    fleet = Coordinator.create(tmp_path / "fleet", classes=["Scan"], broker=broker.url)
    names, store = [f"d{number}" for number in range(300)], Store(tmp_path / "fleet")
    fleet.enroll(*names, into=tmp_path)
    serve(shell)
    for some in (names[first::6] for first in range(6)):  # paho stops at 1,024 descriptors
        shell.start(
            f"env PYTHONPATH={ROOT} {sys.executable} -m tests.e2e.gateways {' '.join(some)}"
        )
    until(lambda: all(sum(member.counts) for member in store.members.values()), "their rows")

    started = time.monotonic()
    run = fleet.train()

    counted = store.ledger.statistics(store.ledger.draft())
    assert run.state == "published"
    assert {member.pseudonym for member in store.members.values()} <= counted.keys()
    until(lambda: not fleet.status().unconfirmed, "all to hold the model")
    print(f"The run took {time.monotonic() - started:.0f} s: {dict(broker.counts)}")
    assert broker.counts["refused"] == 0
    assert broker.counts["discarded inbound"] + broker.counts["discarded outbound"] > 0
