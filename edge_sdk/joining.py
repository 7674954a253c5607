"""Trade a ticket for a place in the fleet."""

from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from edge_sdk.agent import Agent, channel_to
from edge_sdk.files import new_folder, require_empty
from edge_sdk.store import DeviceStore, Profile
from protocol import certificates
from protocol.channel import Backoff, Received
from protocol.errors import RescindError
from protocol.keys import Identity
from protocol.link import Link
from protocol.messages import Admission, Join
from protocol.ticket import Ticket
from protocol.topics import COORDINATOR, check_device_name, ticket_holder


def join(ticket: Ticket, folder: Path, link: Link, identity: Identity, timeout: float) -> None:
    """Create the device's folder once the coordinator admits it, then fetch the model."""
    require_empty(folder)
    profile = Profile(check_device_name(ticket.device), ticket.fleet, identity.secret)
    # The folder is built first, so that a ticket is not spent where it cannot be written.
    with new_folder(folder) as staging, closing((new := DeviceStore(staging, profile)).database):
        # The ticket's TLS key has passed through other hands, so the device makes its own.
        key = certificates.new_key() if ticket.access.certificate else ""
        new.accesses["access"] = replace(ticket.access, certificate="", key=key)
        asked = Join(identity.public, key and certificates.public_half(key))
        if certificate := _await_admission(ticket, link, asked, timeout).certificate:
            new.take_certificate(certificate)
    store = DeviceStore(folder)
    with closing(store.database):
        agent, deadline = Agent(store, link), link.now() + timeout
        agent.announce()
        while not (store.model() and agent.acknowledged) and link.now() < deadline:
            agent.step(0.2)


def _await_admission(ticket: Ticket, link: Link, asked: Join, timeout: float) -> Admission:
    channel = channel_to(ticket.fleet, link, ticket_holder(ticket.device), Identity(ticket.token))
    deadline, retry = link.now() + timeout, Backoff(link.now(), first=3, longest=8)
    channel.send(COORDINATOR, asked)
    while link.now() < deadline:
        event = channel.receive(0.2)
        if isinstance(event, Received) and isinstance(event.message, Admission):
            if event.message.refusal:
                raise RescindError(event.message.refusal)
            return event.message
        if retry.due(link.now()):
            channel.send(COORDINATOR, asked)
    raise RescindError(
        f"the coordinator did not answer in {timeout:g} s; check that `rescind serve` runs, that "
        "the broker has the fleet's ACL, and that no newer ticket has replaced this one"
    )
