"""Open the TCP connection to a broker, through the HTTP proxy that the environment names."""

import socket
from base64 import b64encode
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from protocol.transport.broker import Node


class ProxyError(OSError):
    def __init__(self, variable: str, problem: object) -> None:
        super().__init__(f"the proxy in {variable} failed ({problem})")


def dial(node: Node, timeout: float) -> socket.socket:
    """`mqtt_proxy` is binding. The web's proxy is only tried first, as many pass nothing else."""
    if proxy := _proxy_for(node, "mqtt"):
        return _tunnel(node, timeout, proxy, "mqtt_proxy")
    kind = "https" if node.encrypted else "http"
    if node.loopback or not (proxy := _proxy_for(node, kind)):
        return socket.create_connection(node.address, timeout)
    try:
        return _tunnel(node, timeout, proxy, f"{kind}_proxy")
    except ProxyError:
        with suppress(OSError):
            return socket.create_connection(node.address, timeout)
        raise


def _proxy_for(node: Node, kind: str) -> str | None:
    proxy = getproxies().get(kind)
    return proxy if proxy and not proxy_bypass(f"{node.host}:{node.port}") else None


def _tunnel(node: Node, timeout: float, proxy: str, variable: str) -> socket.socket:
    connection, headers = _read(proxy, variable, timeout)
    connection.set_tunnel(*node.address, headers)
    try:
        connection.connect()
    except (OSError, HTTPException, UnicodeError) as error:
        connection.close()
        raise ProxyError(variable, error) from error
    tunnel: socket.socket = connection.sock
    return tunnel


def _read(proxy: str, variable: str, timeout: float) -> tuple[HTTPConnection, dict[str, str]]:
    """No error repeats the address, which may hold a password."""
    with suppress(ValueError, HTTPException):
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        if parts.scheme == "http" and parts.hostname:
            login = unquote(f"{parts.username}:{parts.password or ''}").encode()
            headers = {"Proxy-Authorization": f"Basic {b64encode(login).decode()}"}
            connection = HTTPConnection(parts.hostname, parts.port or 80, timeout)
            return connection, headers if parts.username else {}
    raise ProxyError(variable, "write it as http://HOST:PORT")
