"""Move a fleet to another broker.

The fleet changes its broker at once, and a `Move` keeps the old one in use. Each device has a
`Seat` until it reports from the new one. All of it is stored, and goes on after a restart.
"""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from coordinator.fleet.pki import credentials
from coordinator.fleet.pki.broker_choice import BrokerChoice
from coordinator.store.folder import Store
from coordinator.store.records import BrokerSettings, Member, Move, PendingCredentials, now
from coordinator.wording import abridged
from protocol.crypto import certificates
from protocol.errors import InvalidInput, WrongState
from protocol.transport.broker import Access
from protocol.wire.messages import Hello, Relocation
from protocol.wire.ticket import broker_digest

Logins = Mapping[str, tuple[str, str]]  # a user and a password, by device

_MOST_CERTIFICATES = 1000  # of one device

log = logging.getLogger("rescind.roster")


def listening(store: Store) -> list[Member]:
    """Devices that may still need to hear from the coordinator, and holders of good tickets."""
    return [
        member
        for member in store.members.values()
        if not member.revoked and (member.state != "removed" or member.model)
        if member.keys or member.invitation.expires > now()
    ]


def stragglers(store: Store) -> list[Member]:
    return [member for member in listening(store) if member.pending]


def begin(store: Store, choice: BrokerChoice, logins: Logins) -> None:
    with store.database.transaction():
        if store.move:
            raise WrongState("a move is under way; end it first with --finish or --cancel")
        if choice.url == (old := store.broker_settings).url:
            raise WrongState(f"the fleet's broker is {old.url} already")
        for name in logins:
            store.member(name)
        fleet, members = store.config.fleet.id, listening(store)
        held = credentials.first_credentials(fleet, choice, old.credentials.authority)
        if held.access.password and (lacking := [m.name for m in members if m.name not in logins]):
            raise InvalidInput(f"this broker needs a login for {abridged(lacking)}; give --logins")
        store.move = Move(old, {member.name: member.broker_user for member in members}, now())
        store.broker_settings = BrokerSettings(choice.url, held, choice.embedded)
        for member in members:
            user, password = logins.get(member.name, ("", ""))
            if held.access.username or user or password:
                credentials.check_devices_login(held, user := user or member.name, password)
            _pending(store, member, PendingCredentials(user, password))


def cancel(store: Store) -> None:
    """It becomes a move in the other direction, for those that have left or may have."""
    with store.database.transaction():
        move, members = _under_way(store), listening(store)
        users = {m.name: m.pending.user if m.pending else m.broker_user for m in members}
        store.move, store.broker_settings = Move(store.broker_settings, users, now()), move.old
        for member in members:
            has_stayed = member.pending and not member.pending.is_told
            named = member.name if move.old.credentials.access.username else ""
            _pending(
                store,
                member,
                None if has_stayed else PendingCredentials(move.users.get(member.name, named)),
            )
        finish_if_done(store)


def finish(store: Store) -> list[str]:
    """The old broker is no longer used. Returns the devices that were left there."""
    with store.database.transaction():
        _under_way(store)
        left, store.move = [member.name for member in stragglers(store)], None
        for member in store.members.values():
            # The others go on trying, and may arrive.
            if member.pending and not member.pending.is_told:
                _pending(store, member, None)
    return left


def finish_if_done(store: Store) -> None:
    if store.move and not stragglers(store):
        with store.database.transaction():
            if store.move and not stragglers(store):
                finish(store)
                log.info("every device has moved; the old broker is no longer used")


def hear(store: Store, member: Member, hello: Hello, *, may_tell: bool) -> None:
    """Update `member`, which the caller stores."""
    pending = member.pending and replace(member.pending)
    if pending and hello.broker == broker_digest(store.config.fleet.broker):
        return _arrive(store, member, pending, hello)
    if pending is None and is_at_old_broker(store, hello):  # its folder was put back from a copy
        pending = PendingCredentials(member.broker_user)
    if pending:
        pending.is_told, pending.failure = pending.is_told or may_tell, hello.move_failure
        if hello.tls_key not in ("", pending.tls_key) and len(member.issued) < _MOST_CERTIFICATES:
            pending.tls_key = hello.tls_key
            pending.certificate = credentials.certify_pending(store, member, pending)
    member.pending = pending


def is_at_old_broker(store: Store, hello: Hello) -> bool:
    return bool((move := store.move) and hello.broker == broker_digest(move.old.url))


def order_for(store: Store, member: Member, hello: Hello) -> Relocation | None:
    if not ((pending := member.pending) and pending.is_told):
        return None
    settings = store.broker_settings
    own, certificate = (
        settings.credentials.access,
        pending.certificate if hello.tls_key == pending.tls_key else "",
    )
    access = Access(own.authority, own.undated, certificate, "", pending.user, pending.password)
    return Relocation(settings.url, access, is_certified=settings.credentials.authority is not None)


def _arrive(store: Store, member: Member, pending: PendingCredentials, hello: Hello) -> None:
    member.pending, member.broker_user = None, pending.user
    if store.credentials.authority is None:
        member.tls_key = member.certificate = ""
    elif pending.certificate and hello.certificate == certificates.serial_of(pending.certificate):
        member.tls_key, member.certificate = pending.tls_key, pending.certificate
    log.info("%s has moved to the fleet's broker", member.name, extra={"device": member.name})


def _pending(store: Store, member: Member, pending: PendingCredentials | None) -> None:
    member.pending = pending
    store.members[member.name] = member


def _under_way(store: Store) -> Move:
    if move := store.move:
        return move
    raise WrongState(f"no move is under way; the fleet's broker is {store.broker_settings.url}")
