"""Keys and tickets: let a device in, give it its canary, and hand over to a new signing key."""

from collections.abc import Callable
from datetime import timedelta

from msgspec.structs import replace

from coordinator.fleet.moving import listening
from coordinator.fleet.pki import credentials
from coordinator.store.folder import Store
from coordinator.store.records import Invitation, Member, now
from protocol.crypto.keys import MOST_HANDOVERS, Identity
from protocol.errors import WrongState
from protocol.model.canary import Canary
from protocol.receipts.log import CanaryIssued
from protocol.wire import ticket
from protocol.wire.topics import check_device_name

TICKET_LIFETIME = timedelta(days=7)

Entropy = Callable[[int], bytes]


def enroll(
    store: Store, name: str, *, replace: bool, entropy: Entropy, user: str = "", password: str = ""
) -> ticket.Ticket:
    check_device_name(name)
    token = entropy(32)
    invitation = Invitation(Identity(token).public, now() + TICKET_LIFETIME)
    with store.database.transaction():
        member = store.member(name) if replace else store.members.get(name)
        if member is None:
            member = Member(name, entropy(8).hex(), invitation, canaries=[])
            issue_canary(store, member, entropy)
        elif member.state in ("leaving", "removed"):
            raise WrongState(f"{name} was removed or is leaving; enroll it under another name")
        elif member.state == "active" and not replace:
            raise WrongState(f"{name} has joined already; use --replace if it lost its keys")
        if member.revoked:
            member.revoked, member.keys, member.counts = False, None, []
        member.invitation, member.pending = invitation, None
        access = credentials.for_ticket(store, member, user, password)
        store.members[name] = member
    return ticket.Ticket(ticket.FORMAT, store.config.fleet, name, token, invitation.expires, access)


def issue_canary(store: Store, member: Member, entropy: Entropy) -> None:
    version = member.canaries[-1].version + 1 if member.canaries else 0
    canary = Canary(entropy(32), version, len(store.model.classes.names))
    member.canaries.append(canary)
    store.log.append(CanaryIssued(member.pseudonym, canary.commitment()))


def rotate_key(store: Store, entropy: Entropy) -> None:
    """The earlier keys are kept, to hear devices that have yet to follow. They sign no more."""
    with store.database.transaction():
        config = store.config
        if len(config.later_secrets) >= MOST_HANDOVERS:
            raise WrongState(f"a fleet's key can be handed over {MOST_HANDOVERS} times, and was")
        heir = Identity(entropy(32), store.identity)
        fleet = replace(config.fleet, handovers=heir.handovers)
        store.config = replace(
            config, fleet=fleet, later_secrets=[*config.later_secrets, heir.secret]
        )


def with_old_key(store: Store) -> list[str]:
    """Until they follow, they still trust an earlier key."""
    count = len(store.config.later_secrets)
    return [m.name for m in listening(store) if m.keys and m.handovers < count] if count else []
