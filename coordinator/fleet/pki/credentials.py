"""Issue, renew and revoke what each party shows the broker."""

from datetime import datetime

from msgspec.structs import replace

from coordinator.fleet.pki.broker_choice import BrokerChoice, check_login
from coordinator.store.authority import LIFETIME, RENEWAL, Authority, expiry
from coordinator.store.folder import Store
from coordinator.store.records import Credentials, Issued, Member, PendingCredentials, now
from protocol.crypto import certificates
from protocol.errors import InvalidInput
from protocol.transport.broker import Access, nodes_of
from protocol.wire.topics import COORDINATOR


def first_credentials(
    fleet: str, broker: BrokerChoice, authority: Authority | None = None
) -> Credentials:
    """Keys only: `renew` certifies them."""
    if not broker.certifies_members:
        return Credentials(broker.access)
    authority, access = authority or Authority.create(fleet, now()), broker.access
    if broker.own:
        access = Access(authority.certificate, undated=True)
    broker_key = certificates.new_key() if broker.own else ""
    return Credentials(replace(access, key=certificates.new_key()), authority, broker_key)


def renew(store: Store) -> None:
    """Of the coordinator and the broker. The revocation list is brought up to date too."""
    with store.database.transaction():
        if fresh := _renewed(store, store.credentials):
            store.credentials = fresh
        if (move := store.move) and (fresh := _renewed(store, move.old.credentials)):
            move.old.credentials = fresh
            store.move = move


def _renewed(store: Store, held: Credentials) -> Credentials | None:
    if (authority := held.authority) is None:
        return None
    fresh, revoked = replace(held), _revoked(store, today := now())
    if held.expires is None or today > held.expires - RENEWAL:
        fresh.expires = today + LIFETIME
        own_key = certificates.public_half(held.access.key)
        own = authority.certify_member(held.access.username or COORDINATOR, own_key, fresh.expires)
        fresh.access = replace(held.access, certificate=own)
        if held.broker_key:
            urls = (settings.url for settings in store.brokers if settings.credentials.broker_key)
            hosts = {"127.0.0.1", *(node.host for url in urls for node in nodes_of(url))}
            fresh.broker_certificate = authority.certify_broker(
                sorted(hosts), certificates.public_half(held.broker_key), fresh.expires
            )
    if not fresh.expires or (fresh.expires, revoked) == (held.expires, held.revoked):
        return None
    fresh.revoked, fresh.crl = revoked, authority.revocation_list(revoked, fresh.expires)
    return fresh


def for_ticket(store: Store, member: Member, user: str, password: str) -> Access:
    """Whatever the device was given before is revoked. This lasts only as long as the ticket."""
    held = store.credentials
    access = Access(held.access.authority, held.access.undated)
    if held.access.username or user or password:
        member.broker_user = user or member.name
        check_devices_login(held, member.broker_user, password)
        access = replace(access, username=member.broker_user, password=password)
    if held.authority is None:
        return access
    member.issued = [replace(issued, revoked=True) for issued in member.issued]
    member.tls_key = member.certificate = ""
    key = certificates.new_key()
    issued = _issue(
        held.authority, member, certificates.public_half(key), member.invitation.expires
    )
    return replace(access, certificate=issued, key=key)


def certify(store: Store, member: Member) -> None:
    """The key that the device made itself, for the broker at which it is."""
    if authority := store.brokers[-1 if member.pending else 0].credentials.authority:
        member.certificate = _issue(authority, member, member.tls_key, now() + LIFETIME)


def certify_pending(store: Store, member: Member, pending: PendingCredentials) -> str:
    authority = store.credentials.authority
    at_new = replace(member, broker_user=pending.user)  # it shares the list of what was issued
    return _issue(authority, at_new, pending.tls_key, now() + LIFETIME) if authority else ""


def is_due(member: Member) -> bool:
    if not member.tls_key or not member.certificate or member.state == "removed":
        return False
    return now() > expiry(member.certificate) - RENEWAL


def check_devices_login(held: Credentials, user: str, password: str) -> None:
    """It is of the same kind as the coordinator's."""
    if not held.access.username:
        raise InvalidInput("this fleet's broker takes no passwords; leave the login out")
    if held.access.password and not password:
        raise InvalidInput("this broker needs the device's login; add --broker-password-file")
    if password and not held.access.password:
        raise InvalidInput("this fleet's broker takes no passwords; leave the password out")
    check_login(user, password, certified=held.authority is not None)
    if user == held.access.username:
        raise InvalidInput("that is the coordinator's login; ask for one for the device")


def _issue(authority: Authority, member: Member, public_key: str, expires: datetime) -> str:
    certificate = authority.certify_member(member.broker_user or member.name, public_key, expires)
    member.issued.append(Issued(certificates.serial_of(certificate), expires))
    return certificate


def _revoked(store: Store, today: datetime) -> list[int]:
    return [
        issued.serial
        for member in store.members.values()
        for issued in member.issued
        if (member.revoked or issued.revoked) and issued.expires >= today
    ]
