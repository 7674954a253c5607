"""The broker that an operator chooses at `init`, checked before anything is written."""

import re
import socket
import ssl
from dataclasses import dataclass

from coordinator.fleet.embedded_broker import EMBEDDED, free_address
from edge_sdk.common.storage.files import StrPath, read_text
from protocol.errors import InvalidInput
from protocol.transport.broker import Access, nodes_of

SYSTEM = "system"
_MOST_LOGIN_BYTES = 2**16 - 1  # MQTT's limit
_MOST_CERTIFIED_BYTES = 64  # X.509's, for a common name


@dataclass(frozen=True)
class BrokerChoice:
    url: str
    access: Access = Access()  # noqa: RUF009 (it is immutable)
    embedded: bool = False
    own: bool = False  # the fleet's authority certifies the broker as well as its members

    @classmethod
    def of(
        cls,
        broker: str | None,
        *,
        ca: StrPath | None = None,
        user: str = "",
        password: str = "",
        allow_plain_tcp: bool = False,
    ) -> "BrokerChoice":
        if broker == EMBEDDED:
            if ca or user or password:
                raise InvalidInput("the embedded broker has no TLS and no logins; leave them out")
            return cls(free_address(), embedded=True)
        url = f"mqtts://{socket.gethostname()}:8883" if broker is None else broker
        nodes = nodes_of(url)
        if "#" in url:
            raise InvalidInput("a broker's address has no fragment; write a '#' as %23")
        for node in nodes:
            node.check_query()
        if len({(node.scheme, node.wants_certificates) for node in nodes}) > 1:
            raise InvalidInput("the nodes of a cluster must all be reached in the same way")
        if not (nodes[0].encrypted or allow_plain_tcp or all(node.loopback for node in nodes)):
            raise InvalidInput(
                f"{url} is not encrypted; use mqtts://, or accept that with --allow-plain-tcp"
            )
        if ca and not nodes[0].encrypted:
            raise InvalidInput(f"{url} has no TLS for --broker-ca to check; use mqtts:// or wss://")
        access = Access(_authority(ca), username=user, password=password)
        foreign = ca or user or nodes[0].is_managed
        choice = cls(url, access, own=nodes[0].scheme == "mqtts" and not foreign)
        check_login(user, password, certified=choice.certifies_members)
        return choice

    @property
    def certifies_members(self) -> bool:
        node = nodes_of(self.url)[0]
        return node.encrypted and (node.wants_certificates or not self.access.password)


def check_login(user: str, password: str, *, certified: bool) -> None:
    """A user name goes with a password, or with a certificate in that name, or with both."""
    if (password and not user) or (user and not (password or certified)):
        raise InvalidInput("this login needs both --broker-user and --broker-password-file")
    if not user.isprintable() or user != user.strip():
        raise InvalidInput(f"{user!r} cannot be a user name; use printable characters")
    if max(len(user.encode()), len(password.encode())) > _MOST_LOGIN_BYTES:
        raise InvalidInput(f"a user name or password has at most {_MOST_LOGIN_BYTES:,} bytes")
    if certified and len(user.encode()) > _MOST_CERTIFIED_BYTES:
        raise InvalidInput(
            f"a user name in a certificate has at most {_MOST_CERTIFIED_BYTES} bytes"
        )


def _authority(ca: StrPath | None) -> str:
    if ca is None or ca == SYSTEM:
        return ""
    text = re.sub(r"[^\0-\x7f]", "", read_text(ca, 2**19))  # ssl takes no other letters in comments
    try:
        if "PRIVATE KEY" in text:
            raise InvalidInput(f"{ca} holds a private key, which must not go into tickets")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError) as error:
        raise InvalidInput(f"{ca} holds no PEM certificate; ask for the broker's CA") from error
    return text
