"""What `init` makes of a broker's address and login."""

import socket

import pytest

from coordinator.fleet.pki.broker_choice import BrokerChoice
from coordinator.store.authority import Authority
from coordinator.store.records import now
from protocol.errors import RescindError


def test_the_default_is_the_fleets_own_broker_with_tls():
    choice = BrokerChoice.of(None)
    assert (choice.url, choice.own) == (f"mqtts://{socket.gethostname()}:8883", True)


@pytest.mark.parametrize(
    "url", ["mqtt://192.0.2.1", "ws://broker.example", "mqtt://127.0.0.1,mqtt://b"]
)
def test_plain_tcp_off_loopback_needs_the_flag(url):
    with pytest.raises(RescindError, match="--allow-plain-tcp"):
        BrokerChoice.of(url)
    assert not BrokerChoice.of(url, allow_plain_tcp=True).certifies_members


@pytest.mark.parametrize("url", ["mqtt://127.0.0.9", "MQTT://LocalHost:1", "ws://[::1]/x"])
def test_plain_tcp_on_loopback_does_not(url):
    assert BrokerChoice.of(url).url == url


@pytest.mark.parametrize(
    ("url", "choices", "cause"),
    [
        ("mqtts://ops:secret@broker.example", {}, "holds no login"),
        ("mqtts://a b", {}, "not a broker address"),
        ("mqtts://a,mqtt://127.0.0.1", {}, "in the same way"),
        ("mqtt://127.0.0.1", {"user": "ops"}, "needs both"),
        ("mqtts://a", {"password": "x"}, "needs both"),
        ("mqtts://a", {"user": "o" * 65}, "at most 64 bytes"),
        ("mqtts://a?token=secret", {}, "no option 'token'"),
        ("mqtts://a?rate=4", {}, "from 5 to"),
        ("wss://a?rate=fast", {}, "from 5 to"),
        ("wss://a?rate=10&rate=20", {}, "once"),
        ("mqtts://a?alpn=", {}, "a protocol's name"),
        ("mqtt://127.0.0.1?alpn=mqtt", {}, "needs TLS"),
        ("wss://a/mqtt?token=secret#b", {}, "no fragment"),
        ("mqtts://a", {"user": "ops\ntopic #", "password": "x"}, "cannot be a user name"),
        ("mqtt://127.0.0.1", {"ca": "system"}, "has no TLS"),
        ("embedded", {"user": "ops", "password": "x"}, "no logins"),
        ("mqtts://a", {"ca": __file__}, "holds no PEM certificate"),
    ],
)
def test_a_bad_choice_is_refused(url, choices, cause):
    with pytest.raises(RescindError, match=cause) as refused:
        BrokerChoice.of(url, **choices)
    assert "secret" not in str(refused.value)


def test_a_managed_broker_is_not_taken_for_the_fleets_own():
    choice = BrokerChoice.of("mqtts://abc-ats.iot.eu-west-1.amazonaws.com:443?alpn=x-amzn-mqtt-ca")
    assert (choice.own, choice.certifies_members) == (False, True)


def test_a_ca_file_with_its_key_is_kept_out_of_tickets(tmp_path):
    authority = Authority.create("site", now())
    (tmp_path / "ca.pem").write_text(authority.certificate + authority.key)
    with pytest.raises(RescindError, match="private key"):
        BrokerChoice.of("mqtts://a", ca=tmp_path / "ca.pem")
