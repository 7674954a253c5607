"""Trade a ticket for a place in the fleet."""

from contextlib import closing
from pathlib import Path

from edge_sdk.agent import Agent, channel_to
from edge_sdk.files import new_folder, require_empty
from edge_sdk.store import DeviceStore, Profile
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
    with new_folder(folder) as staging:
        DeviceStore(staging, profile).database.close()
        _await_admission(ticket, link, identity, timeout)
    store = DeviceStore(folder)
    with closing(store.database):
        agent, deadline = Agent(store, link), link.now() + timeout
        agent.announce()
        while not (store.model() and agent.acknowledged) and link.now() < deadline:
            agent.step(0.2)


def _await_admission(ticket: Ticket, link: Link, identity: Identity, timeout: float) -> None:
    channel = channel_to(ticket.fleet, link, ticket_holder(ticket.device), Identity(ticket.token))
    deadline, retry = link.now() + timeout, Backoff(link.now(), first=1, longest=4)
    channel.send(COORDINATOR, Join(identity.public))
    while link.now() < deadline:
        event = channel.receive(0.2)
        if isinstance(event, Received) and isinstance(event.message, Admission):
            if event.message.refusal:
                raise RescindError(event.message.refusal)
            return
        if retry.due(link.now()):
            channel.send(COORDINATOR, Join(identity.public))
    raise RescindError(
        f"the coordinator did not answer in {timeout:g} s; check that `rescind serve` runs "
        "and that no newer ticket has replaced this one"
    )
