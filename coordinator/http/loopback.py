"""Both sides let a token travel without TLS only within one machine."""

from protocol.transport.broker import Node


def is_loopback(host: str) -> bool:
    return Node("", host, 0, "").loopback
