"""Where the API and the console listen, and whether that is safe."""

import socket
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from msgspec import Struct

from coordinator.http.loopback import is_loopback
from protocol.errors import InvalidInput, Unavailable


class Listener(Struct, frozen=True):
    host: str
    port: int  # 0 for any that is free
    certificate: str | None = None
    key: str | None = None
    behind_proxy: bool = False

    @classmethod
    def of(
        cls, address: str, certificate: Path | None, key: Path | None, behind_proxy: bool
    ) -> "Listener":
        host, port = _parsed(address)
        if key and not certificate:
            raise InvalidInput("--tls-key goes with --tls-cert")
        if not (is_loopback(host) or certificate or behind_proxy):
            raise InvalidInput(
                f"tokens would travel to {address} in the clear; give --tls-cert and --tls-key, "
                "or --behind-proxy if a proxy adds TLS"
            )
        files = (str(file) if file else None for file in (certificate, key))
        listener = cls(host, port, next(files), next(files), behind_proxy)
        listener.load_certificate(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
        return listener

    def load_certificate(self, context: ssl.SSLContext) -> None:
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, password="")
        except OSError as error:
            raise InvalidInput(
                f"cannot use {self.certificate} for TLS: {error.strerror}; "
                "give a certificate and its key as PEM files, without a password"
            ) from error

    def bind(self) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.port), family=family)
        except OSError as error:
            raise Unavailable(f"cannot serve HTTP: {error.strerror}; choose another") from error

    def url(self, bound: socket.socket) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.certificate else 'http'}://{host}:{bound.getsockname()[1]}"


def _parsed(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port is not None and parts.netloc == address:
            return parts.hostname.encode("idna").decode(), parts.port
    raise InvalidInput(f"{address!r} is not HOST:PORT; write it as 127.0.0.1:8470")
