from datetime import datetime, timezone

import pytest

from protocol.crypto.keys import Identity
from protocol.errors import RescindError
from protocol.transport.broker import Node, nodes_of
from protocol.wire.ticket import FORMAT, Fleet, Ticket
from protocol.wire.topics import COORDINATOR, Topics, check_device_name, ticket_holder


def ticket(version=FORMAT):
    fleet = Fleet("f", "mqtt://127.0.0.1", "rescind", Identity(b"coordinator").public)
    return Ticket(version, fleet, "a", bytes(32), datetime(2030, 1, 1, tzinfo=timezone.utc))


def test_each_device_has_one_topic_in_each_direction():
    topics = Topics("site/rescind", "f")
    for name in ("a", ticket_holder("a")):
        assert topics.route(name, COORDINATOR) == "site/rescind/f/up/a"
        assert topics.route(COORDINATOR, name) == topics.inbox(name) == "site/rescind/f/down/a"
    assert topics.inbox(COORDINATOR) == "site/rescind/f/up/+"


def test_the_longest_prefix_gives_eight_levels():
    assert len(Topics("a/b/c/d/e", "f").inbox("a").split("/")) == 8


@pytest.mark.parametrize("prefix", ["", "a/b/c/d/e/f", "a/", "/a", "a/#", "+", "$SYS", "x" * 33])
def test_an_unsafe_prefix_is_refused(prefix):
    with pytest.raises(RescindError, match="topic prefix"):
        Topics(prefix, "f")


@pytest.mark.parametrize("name", ["a", "7", "gate-1_b", "x" * 63])
def test_plain_device_names_are_allowed(name):
    assert check_device_name(name) == name


@pytest.mark.parametrize(
    "name", ["", "A", "-a", "a/b", "..", "a+", "#", "a\n", "a.ticket", "x" * 64, COORDINATOR]
)
def test_an_unsafe_device_name_is_refused(name):
    with pytest.raises(RescindError, match="cannot name a device"):
        check_device_name(name)


def test_a_broker_address_has_a_default_port():
    assert Node.parse("mqtt://127.0.0.1").address == ("127.0.0.1", 1883)
    assert Node.parse("mqtt://[::1]:99").address == ("::1", 99)


@pytest.mark.parametrize("url", ["127.0.0.1:1883", "http://127.0.0.1", "mqtt://", "mqtt://a:b"])
def test_a_bad_broker_address_shows_the_form(url):
    with pytest.raises(RescindError, match="mqtts://HOST:PORT"):
        Node.parse(url)


@pytest.mark.parametrize(
    ("url", "resource"),
    [
        ("wss://a", "/mqtt"),
        ("wss://a?token=x%2By==", "/mqtt?token=x%2By=="),
        ("wss://a/in?b=1&rate=50&flag&alpn=mqtt&a=2", "/in?b=1&flag&a=2"),
        ("ws://a/ä b?c=d e", "/%C3%A4%20b?c=d%20e"),
    ],
)
def test_a_websocket_passes_on_the_query_that_is_not_rescinds(url, resource):
    assert Node.parse(url).resource == resource


def test_a_comma_in_a_query_begins_no_node():
    nodes = nodes_of("wss://a?scope=read,write, wss://b")
    assert [node.resource for node in nodes] == ["/mqtt?scope=read,write", "/mqtt"]


@pytest.mark.parametrize(
    ("url", "rate"),
    [
        ("mqtts://fleet.example.org", None),
        ("mqtts://fleet.example.org?rate=30", 30),
        ("mqtts://fleet.example.org?rate=0&as=stored-by-0.1.0", None),
        ("mqtts://abc-ats.iot.eu-west-1.amazonaws.com", 100),
        ("mqtts://ec2-192-0-2-1.compute-1.amazonaws.com", None),
        ("mqtts://plant.westeurope-1.ts.eventgrid.azure.net", 100),
        ("mqtts://plant.westeurope-1.ts.eventgrid.azure.net?rate=1000", 1000),
    ],
)
def test_a_rate_is_stated_or_known_by_the_host(url, rate):
    assert Node.parse(url).rate == rate


def test_a_ticket_reads_back():
    assert Ticket.from_bytes(ticket().to_bytes()) == ticket()


@pytest.mark.parametrize("data", [b"", b"{}", b"\xff", ticket().to_bytes()[:-9]])
def test_another_file_is_not_a_ticket(data):
    with pytest.raises(RescindError, match="not a ticket"):
        Ticket.from_bytes(data)


def test_a_newer_ticket_asks_for_an_upgrade():
    with pytest.raises(RescindError, match="upgrade"):
        Ticket.from_bytes(ticket(FORMAT + 1).to_bytes())
