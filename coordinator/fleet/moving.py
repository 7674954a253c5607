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
from coordinator.store.records import Member, Move, Seat, Venue, now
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
    return [member for member in listening(store) if member.seat]


def begin(store: Store, choice: BrokerChoice, logins: Logins) -> None:
    with store.database.transaction():
        if store.move:
            raise WrongState("a move is under way; end it first with --finish or --cancel")
        if choice.url == (old := store.venue).url:
            raise WrongState(f"the fleet's broker is {old.url} already")
        for name in logins:
            store.member(name)
        fleet, members = store.config.fleet.id, listening(store)
        held = credentials.first_credentials(fleet, choice, old.credentials.authority)
        if held.access.password and (lacking := [m.name for m in members if m.name not in logins]):
            raise InvalidInput(f"this broker needs a login for {abridged(lacking)}; give --logins")
        store.move = Move(old, {member.name: member.broker_user for member in members}, now())
        store.venue = Venue(choice.url, held, choice.embedded)
        for member in members:
            user, password = logins.get(member.name, ("", ""))
            if held.access.username or user or password:
                credentials.check_devices_login(held, user := user or member.name, password)
            _seat(store, member, Seat(user, password))


def cancel(store: Store) -> None:
    """It becomes a move in the other direction, for those that have left or may have."""
    with store.database.transaction():
        move, members = _under_way(store), listening(store)
        users = {m.name: m.seat.user if m.seat else m.broker_user for m in members}
        store.move, store.venue = Move(store.venue, users, now()), move.old
        for member in members:
            has_stayed = member.seat and not member.seat.is_told
            named = member.name * bool(move.old.credentials.access.username)
            _seat(store, member, None if has_stayed else Seat(move.users.get(member.name, named)))
        finish_if_done(store)


def finish(store: Store) -> list[str]:
    """The old broker is no longer used. Returns the devices that were left there."""
    with store.database.transaction():
        _under_way(store)
        left, store.move = [member.name for member in stragglers(store)], None
        for member in store.members.values():
            if member.seat and not member.seat.is_told:  # the others go on trying, and may arrive
                _seat(store, member, None)
    return left


def finish_if_done(store: Store) -> None:
    if store.move and not stragglers(store):
        with store.database.transaction():
            if store.move and not stragglers(store):
                finish(store)
                log.info("every device has moved; the old broker is no longer used")


def hear(store: Store, member: Member, hello: Hello, *, may_tell: bool) -> None:
    """Update `member`, which the caller stores."""
    seat = member.seat and replace(member.seat)
    if seat and hello.broker == broker_digest(store.config.fleet.broker):
        return _arrive(store, member, seat, hello)
    if seat is None and is_at_old_broker(store, hello):  # its folder was put back from a copy
        seat = Seat(member.broker_user)
    if seat:
        seat.is_told, seat.failure = seat.is_told or may_tell, hello.move_failure
        if hello.tls_key not in ("", seat.tls_key) and len(member.issued) < _MOST_CERTIFICATES:
            seat.tls_key = hello.tls_key
            seat.certificate = credentials.certify_seat(store, member, seat)
    member.seat = seat


def is_at_old_broker(store: Store, hello: Hello) -> bool:
    return bool((move := store.move) and hello.broker == broker_digest(move.old.url))


def order_for(store: Store, member: Member, hello: Hello) -> Relocation | None:
    if not ((seat := member.seat) and seat.is_told):
        return None
    venue = store.venue
    own, certificate = venue.credentials.access, seat.certificate * (hello.tls_key == seat.tls_key)
    access = Access(own.authority, own.undated, certificate, "", seat.user, seat.password)
    return Relocation(venue.url, access, is_certified=venue.credentials.authority is not None)


def _arrive(store: Store, member: Member, seat: Seat, hello: Hello) -> None:
    member.seat, member.broker_user = None, seat.user
    if store.credentials.authority is None:
        member.tls_key = member.certificate = ""
    elif seat.certificate and hello.certificate == certificates.serial_of(seat.certificate):
        member.tls_key, member.certificate = seat.tls_key, seat.certificate
    log.info("%s has moved to the fleet's broker", member.name, extra={"device": member.name})


def _seat(store: Store, member: Member, seat: Seat | None) -> None:
    member.seat = seat
    store.members[member.name] = member


def _under_way(store: Store) -> Move:
    if move := store.move:
        return move
    raise WrongState(f"no move is under way; the fleet's broker is {store.venue.url}")
