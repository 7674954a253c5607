"""The fleet's certificate authority."""

import secrets
from collections.abc import Iterable
from datetime import datetime, timedelta, timezone

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from msgspec import Struct

from protocol.crypto import certificates
from protocol.crypto.certificates import PEM
from protocol.transport.broker import ip_of

LIFETIME = timedelta(days=3 * 365)
RENEWAL = timedelta(days=2 * 365)  # before the end, so that a device may stay away that long

_OWN_LIFETIME = timedelta(days=50 * 365)
_LONG_AGO = datetime(1970, 1, 1, tzinfo=timezone.utc)  # a broker's clock may be behind
_BROKER = "rescind broker"  # no device can have this name


class Authority(Struct, frozen=True):
    certificate: str
    key: str

    @classmethod
    def create(cls, fleet: str, today: datetime) -> "Authority":
        key, name = certificates.new_key(), f"rescind fleet {fleet}"
        signs_only = x509.KeyUsage(
            digital_signature=False, content_commitment=False, key_encipherment=False,
            data_encipherment=False, key_agreement=False, key_cert_sign=True, crl_sign=True,
            encipher_only=False, decipher_only=False,
        )  # fmt: skip
        draft = (
            _draft(name, certificates.public_half(key), today + _OWN_LIFETIME)
            .issuer_name(_name(name))
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(signs_only, critical=True)
        )
        signed = draft.sign(certificates.private_key(key), hashes.SHA256())
        return cls(signed.public_bytes(PEM).decode(), key)

    def certify_member(self, name: str, public_key: str, expires: datetime) -> str:
        """Good for a client only, so that no device can pose as the broker."""
        return self._sign(_draft(name, public_key, expires), [ExtendedKeyUsageOID.CLIENT_AUTH])

    def certify_broker(self, hosts: Iterable[str], public_key: str, expires: datetime) -> str:
        """Good for a client too, as which the nodes of a cluster reach each other."""
        names = [x509.IPAddress(ip) if (ip := ip_of(h)) else x509.DNSName(h) for h in hosts]
        draft = _draft(_BROKER, public_key, expires).add_extension(
            x509.SubjectAlternativeName(names), critical=False
        )
        return self._sign(draft, [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])

    def revocation_list(self, serials: Iterable[int], expires: datetime) -> str:
        issuer = certificates.certificate(self.certificate).subject
        revoked = [x509.RevokedCertificateBuilder(serial, _LONG_AGO).build() for serial in serials]
        draft = x509.CertificateRevocationListBuilder(issuer, _LONG_AGO, expires, [], revoked)
        signed = draft.sign(certificates.private_key(self.key), hashes.SHA256())
        return signed.public_bytes(PEM).decode()

    def _sign(self, draft: x509.CertificateBuilder, purposes: list[x509.ObjectIdentifier]) -> str:
        key = certificates.private_key(self.key)
        signed = (
            draft.issuer_name(certificates.certificate(self.certificate).subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(x509.ExtendedKeyUsage(purposes), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key()), critical=False
            )
            .sign(key, hashes.SHA256())
        )
        return signed.public_bytes(PEM).decode()


def expiry(certificate: str) -> datetime:
    return certificates.certificate(certificate).not_valid_after_utc


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _draft(name: str, public_key: str, expires: datetime) -> x509.CertificateBuilder:
    key = certificates.public_key(public_key)
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key)
        .serial_number(1 + secrets.randbits(62))  # small enough for a msgpack integer
        .not_valid_before(_LONG_AGO)
        .not_valid_after(expires)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
