import os
import socket
from datetime import timedelta

import pytest
from msgspec.structs import replace

from coordinator.fleet import enrolment
from edge_sdk import Device, RescindError
from edge_sdk.agent import joining
from protocol.crypto.keys import Identity


@pytest.fixture
def ticket(fleet):
    return enrolment.enroll(fleet.store, "new", replace=False, entropy=os.urandom)


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home").mkdir()
    return tmp_path / "home"


def join(fleet, ticket, folder):
    link = fleet.broker.connect(ticket.fleet.topics.inbox(ticket.device))
    joining.join(ticket, folder, link, Identity.generate(), timeout=5)


def test_a_ticket_works_once(fleet, ticket, home):
    join(fleet, ticket, home / "deep/first")
    assert Device(home / "deep/first").status().model == str(fleet.model.version)
    assert not (home / "deep/first/device.db").stat().st_mode & 0o077
    with pytest.raises(RescindError, match=r"\Athe ticket was used.*--replace`\)\Z"):
        join(fleet, ticket, home / "other/second")
    assert [path.name for path in home.iterdir()] == ["deep"]


def test_an_expired_ticket_creates_nothing(fleet, ticket, home):
    with fleet.store.members.edit("new") as member:
        expires = member.invitation.expires - timedelta(days=8)
        member.invitation = replace(member.invitation, expires=expires)
    with pytest.raises(RescindError, match=r"\Athe ticket has expired.*enroll new`\)\Z"):
        join(fleet, ticket, home)
    assert not list(home.iterdir())


def test_a_wrong_token_gets_no_answer(fleet, ticket, home):
    with pytest.raises(RescindError, match="did not answer"):
        join(fleet, replace(ticket, token=bytes(32)), home / "new")
    assert not list(home.iterdir())


def test_a_folder_in_use_does_not_spend_the_ticket(fleet, ticket, home):
    (home / "mine").touch()
    with pytest.raises(RescindError, match="not empty"):
        join(fleet, ticket, home)
    assert not fleet.store.members["new"].invitation.used


def test_an_unreachable_broker_gives_one_line_and_creates_nothing(ticket, home, tmp_path, edge):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"mqtt://127.0.0.1:{closed.getsockname()[1]}"
        file = tmp_path / "new.ticket"
        file.write_bytes(replace(ticket, fleet=replace(ticket.fleet, broker=url)).to_bytes())
        result = edge("join", file, "--dir", home / "new")
    assert (result.status, result.err.count("\n")) == (1, 1)
    assert result.err.startswith(f"error: cannot use the broker at {url}")
    assert not list(home.iterdir())
