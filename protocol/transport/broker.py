"""Where a broker is, and what a member shows to be let in."""

import ipaddress
import os
import re
import ssl
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from msgspec import Struct

from protocol.errors import InvalidInput

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?")
_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name


@dataclass(frozen=True)
class Node:
    scheme: str
    host: str
    port: int
    path: str

    @classmethod
    def parse(cls, url: str) -> "Node":
        with suppress(ValueError):
            parts = urlsplit(url.strip())
            if "@" in parts.netloc:
                raise InvalidInput("a broker's address holds no login; give it with --broker-user")
            host = parts.hostname or ""
            if parts.scheme in _PORTS and (_HOST_NAME.fullmatch(host) or ip_of(host)):
                return cls(parts.scheme, host, parts.port or _PORTS[parts.scheme], parts.path)
        raise InvalidInput(
            f"{url!r} is not a broker address; write it as mqtts://HOST:PORT, "
            "or with mqtt, ws or wss"
        )

    @property
    def encrypted(self) -> bool:
        return self.scheme in ("mqtts", "wss")

    @property
    def websocket(self) -> bool:
        return self.scheme in ("ws", "wss")

    @property
    def loopback(self) -> bool:
        address = ip_of(self.host)
        return address.is_loopback if address else self.host == "localhost"

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port


def nodes_of(broker: str) -> list[Node]:
    """A cluster is written as its nodes' addresses, with commas between them."""
    return [Node.parse(url) for url in broker.split(",")]


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return None if "%" in host else ipaddress.ip_address(host)
    return None


class Access(Struct, frozen=True, omit_defaults=True):
    """Certificates and keys are PEM. With no `authority`, the system's are trusted."""

    authority: str = ""
    undated: bool = False  # ignore the dates of the broker's certificate, and so a wrong clock
    certificate: str = ""
    key: str = ""
    username: str = ""
    password: str = ""

    def tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=self.authority or None)
        if self.undated:
            context.verify_flags |= _NO_CHECK_TIME
        if self.certificate:
            # `ssl` reads keys only from files. This one is never on a disk, which may be full.
            with open(os.memfd_create("key"), "w") as file:
                print(self.certificate, self.key, sep="\n", file=file, flush=True)
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
