"""Trade a ticket for a place in the fleet."""

from contextlib import closing
from pathlib import Path

import msgspec
from msgspec.structs import replace

from edge_sdk.agent.loop import Agent, channel_to
from edge_sdk.common.storage.files import clear_leftovers, new_folder, remembered, require_empty
from edge_sdk.store.folder import DATABASE, DeviceStore, Profile
from protocol.crypto import certificates
from protocol.crypto.keys import Identity, sha256
from protocol.errors import Unavailable, WrongState
from protocol.transport.link import Link
from protocol.wire.channel import Backoff, Received
from protocol.wire.messages import Admission, Join
from protocol.wire.ticket import Ticket
from protocol.wire.topics import COORDINATOR, check_device_name, ticket_holder


def require_room(ticket: Ticket, folder: Path) -> None:
    """The folder must be empty, unless this ticket's join was cut short in it."""
    if _awaits_model(ticket, folder):
        clear_leftovers(folder)
    else:
        require_empty(folder)


def join(ticket: Ticket, folder: Path, link: Link, identity: Identity, timeout: float) -> None:
    """Create the device's folder once the coordinator admits it, then fetch the model."""
    require_room(ticket, folder)
    if not (folder / DATABASE).exists():
        _create(ticket, folder, link, identity, timeout)
    store = DeviceStore(folder)
    with closing(store.database):
        agent, deadline = Agent(store, link), link.now() + timeout
        agent.announce()
        while not (store.model() and agent.acknowledged) and link.now() < deadline:
            agent.step(0.2)


def _name_of(ticket: Ticket) -> str:
    return sha256(ticket.token).hex()[:32]


def _awaits_model(ticket: Ticket, folder: Path) -> bool:
    if not (folder / DATABASE).is_file():
        return False
    with closing((store := DeviceStore(folder)).database):
        return store.profile.ticket == _name_of(ticket) and not (
            store.model() or store.state.removed
        )


def _create(ticket: Ticket, folder: Path, link: Link, identity: Identity, timeout: float) -> None:
    name = check_device_name(ticket.device)
    # The ticket's TLS key has passed through other hands, so the device makes its own.
    key = certificates.new_key() if ticket.access.certificate else ""
    # The folder is built first, so that a ticket is not spent where it cannot be written.
    with new_folder(folder) as staging:
        # A spent ticket still admits the keys that spent it, so a retry must bring the same.
        keys = remembered(staging, _name_of(ticket), msgspec.msgpack.encode((identity.secret, key)))
        secret, key = msgspec.msgpack.decode(keys, type=tuple[bytes, str])
        new = DeviceStore(staging, Profile(name, ticket.fleet, secret, _name_of(ticket)))
        with closing(new.database):
            new.accesses["access"] = replace(ticket.access, certificate="", key=key)
            asked = Join(new.identity.public, key and certificates.public_half(key))
            if certificate := _await_admission(ticket, link, asked, timeout).certificate:
                new.take_certificate(certificate)


def _await_admission(ticket: Ticket, link: Link, asked: Join, timeout: float) -> Admission:
    channel = channel_to(ticket.fleet, link, ticket_holder(ticket.device), Identity(ticket.token))
    deadline, retry = link.now() + timeout, Backoff(link.now(), first=3, longest=8)
    channel.send(COORDINATOR, asked)
    while link.now() < deadline:
        event = channel.receive(0.2)
        if isinstance(event, Received) and isinstance(event.message, Admission):
            if event.message.refusal:
                raise WrongState(event.message.refusal)
            return event.message
        if retry.due(link.now()):
            channel.send(COORDINATOR, asked)
    raise Unavailable(
        f"the coordinator did not answer in {timeout:g} s; check that `rescind serve` runs, that "
        "the broker has the fleet's ACL, and that no newer ticket has replaced this one"
    )
