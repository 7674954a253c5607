"""Where a broker is, and what a member shows to be let in."""

import ipaddress
import os
import re
import ssl
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import IO
from urllib.parse import quote, unquote, urlsplit

from msgspec import Struct

from protocol.errors import InvalidInput

MANAGED_RATE = 100  # packets a second that AWS IoT and Azure Event Grid take on a connection
LOWEST_RATE = 5

_PORTS = {"mqtt": 1883, "mqtts": 8883, "ws": 80, "wss": 443}
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?")
_MANAGED_HOST = re.compile(r".+\.(iot\.[a-z0-9-]+\.amazonaws\.com(\.cn)?|eventgrid\.azure\.net)")
_BETWEEN_NODES = re.compile(r",(?=\s*\w+://)")  # a query may hold commas too
_KEPT_IN_A_URL = "%/:?@!$&'()*+,;="
# The options in a query that are meant for Rescind: each one's form, and that in words.
_OPTIONS = {
    "alpn": (r"[!-~]{1,255}", "a protocol's name"),
    "certify": ("yes", "yes"),
    "rate": (r"[5-9]|[1-9][0-9]{1,5}", f"from {LOWEST_RATE} to 999999 packets a second"),
}
_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which `ssl` does not name


@dataclass(frozen=True)
class Node:
    scheme: str
    host: str
    port: int
    path: str
    query: str = ""

    @classmethod
    def parse(cls, url: str) -> "Node":
        with suppress(ValueError):
            parts = urlsplit(url.strip())
            if "@" in parts.netloc:
                raise InvalidInput("a broker's address holds no login; give it with --broker-user")
            host = parts.hostname or ""
            if parts.scheme in _PORTS and (_HOST_NAME.fullmatch(host) or ip_of(host)):
                port = parts.port or _PORTS[parts.scheme]
                return cls(parts.scheme, host, port, parts.path, parts.query)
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
        return is_loopback(self.host)

    @property
    def is_managed(self) -> bool:
        return bool(_MANAGED_HOST.fullmatch(self.host))

    @property
    def address(self) -> tuple[str, int]:
        return self.host, self.port

    @property
    def resource(self) -> str:
        """What a WebSocket asks the server for: the path, and the query less Rescind's options."""
        query = "&".join(field for field in self._fields if field.partition("=")[0] not in _OPTIONS)
        return quote((self.path or "/mqtt") + (query and f"?{query}"), _KEPT_IN_A_URL)

    @property
    def alpn(self) -> str:
        return self._option("alpn")

    @property
    def rate(self) -> int | None:
        """The packets that it takes in a second, if it is known to have a limit."""
        if stated := self._option("rate"):
            return int(stated)
        return MANAGED_RATE if self.is_managed else None

    @property
    def wants_certificates(self) -> bool:
        """Even of members that have a password."""
        return bool(self._option("certify"))

    def check_query(self) -> None:
        """For a new address. A stored one may be from a release that ignored its query."""
        names = [field.partition("=")[0] for field in self._fields]
        for name in names:
            if name not in _OPTIONS:
                if not self.websocket:
                    raise InvalidInput(
                        f"{self.scheme}:// has no option {name!r}; it takes {', '.join(_OPTIONS)}"
                    )
            elif names.count(name) > 1 or not self._option(name):
                raise InvalidInput(f"give the broker's option {name} once, as {_OPTIONS[name][1]}")
            elif name != "rate" and not self.encrypted:
                raise InvalidInput(f"the broker's option {name} needs TLS; use mqtts:// or wss://")

    @property
    def _fields(self) -> list[str]:
        return [field for field in self.query.split("&") if field]

    def _option(self, name: str) -> str:
        value = unquote(dict(field.partition("=")[::2] for field in self._fields).get(name, ""))
        return value if re.fullmatch(_OPTIONS[name][0], value) else ""


def nodes_of(broker: str) -> list[Node]:
    """A cluster is written as its nodes' addresses, with commas between them."""
    return [Node.parse(url) for url in _BETWEEN_NODES.split(broker)]


def ip_of(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return None if "%" in host else ipaddress.ip_address(host)
    return None


def is_loopback(host: str) -> bool:
    address = ip_of(host)
    return address.is_loopback if address else host == "localhost"


class Access(Struct, frozen=True, omit_defaults=True):
    """Certificates and keys are PEM. With no `authority`, the system's are trusted."""

    authority: str = ""
    undated: bool = False  # ignore the dates of the broker's certificate, and so a wrong clock
    certificate: str = ""
    key: str = ""
    username: str = ""
    password: str = ""

    def tls(self, alpn: str = "") -> ssl.SSLContext:
        context = ssl.create_default_context(cadata=self.authority or None)
        # Python 3.13 changed both, and a fleet's members must agree. Strict checks would refuse
        # an authority without a key usage, as Mosquitto's manual makes it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if alpn:
            context.set_alpn_protocols([alpn])
        if self.undated:
            context.verify_flags |= _NO_CHECK_TIME
        if self.certificate:
            with _file_in_memory() as file:  # `ssl` reads keys only from files
                print(self.certificate, self.key, sep="\n", file=file, flush=True)
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _file_in_memory() -> IO[str]:
    """Never on a disk, which may be full."""
    if hasattr(os, "memfd_create"):  # conda's builds of Python lack it
        return open(os.memfd_create("key"), "w")
    return tempfile.TemporaryFile("w", dir="/dev/shm")
