"""Issue, renew and revoke what each party shows the broker."""

from datetime import datetime

from msgspec.structs import replace

from coordinator.fleet.pki.broker_choice import BrokerChoice, check_login
from coordinator.store.authority import LIFETIME, RENEWAL, Authority, expiry
from coordinator.store.folder import Store
from coordinator.store.records import Credentials, Issued, Member, now
from protocol.crypto import certificates
from protocol.errors import InvalidInput
from protocol.transport.broker import Access, nodes_of
from protocol.wire.topics import COORDINATOR


def first_credentials(fleet: str, broker: BrokerChoice) -> Credentials:
    """Keys only: `renew` certifies them."""
    if not broker.certifies_members:
        return Credentials(broker.access)
    authority, access = Authority.create(fleet, now()), broker.access
    if broker.own:
        access = Access(authority.certificate, undated=True)
    broker_key = certificates.new_key() if broker.own else ""
    return Credentials(replace(access, key=certificates.new_key()), authority, broker_key)


def renew(store: Store) -> Credentials:
    """Of the coordinator and the broker. The revocation list is brought up to date too."""
    with store.database.transaction():
        held, today = store.credentials, now()
        if (authority := held.authority) is None:
            return held
        fresh, revoked = replace(held), _revoked(store, today)
        if held.expires is None or today > held.expires - RENEWAL:
            fresh.expires = today + LIFETIME
            own_key = certificates.public_half(held.access.key)
            name = held.access.username or COORDINATOR
            own = authority.certify_member(name, own_key, fresh.expires)
            fresh.access = replace(held.access, certificate=own)
            if held.broker_key:
                hosts = {"127.0.0.1", *(node.host for node in nodes_of(store.config.fleet.broker))}
                fresh.broker_certificate = authority.certify_broker(
                    sorted(hosts), certificates.public_half(held.broker_key), fresh.expires
                )
        if fresh.expires and (fresh.expires, revoked) != (held.expires, held.revoked):
            fresh.revoked, fresh.crl = revoked, authority.revocation_list(revoked, fresh.expires)
            store.credentials = fresh
        return fresh


def for_ticket(store: Store, member: Member, user: str, password: str) -> Access:
    """Whatever the device was given before is revoked. This lasts only as long as the ticket."""
    held = store.credentials
    access = Access(held.access.authority, held.access.undated)
    if held.access.username or user or password:
        member.broker_user = user or member.name
        _check_devices_login(held, member.broker_user, password)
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
    """The key that the device made itself."""
    if authority := store.credentials.authority:
        member.certificate = _issue(authority, member, member.tls_key, now() + LIFETIME)


def is_due(member: Member) -> bool:
    if not member.tls_key or not member.certificate or member.state == "removed":
        return False
    return now() > expiry(member.certificate) - RENEWAL


def _check_devices_login(held: Credentials, user: str, password: str) -> None:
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
