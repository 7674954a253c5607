"""The embedded broker: amqtt on 127.0.0.1, for a fleet that lives on one machine."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from protocol.errors import Unavailable
from protocol.transport.broker import Node

EMBEDDED = "embedded"
_HOST = "127.0.0.1"


class PortTaken(Unavailable):
    pass


def free_address() -> str:
    with socket.create_server((_HOST, 0)) as probe:
        return f"mqtt://{_HOST}:{probe.getsockname()[1]}"


@contextmanager
def embedded_broker(url: str) -> Iterator[None]:
    from amqtt.broker import Broker
    from amqtt.errors import BrokerError

    for chatty in ("amqtt", "transitions"):  # they report every disconnection as an error
        logging.getLogger(chatty).setLevel(logging.CRITICAL)
    config = {
        "listeners": {"default": {"type": "tcp", "bind": f"{_HOST}:{Node.parse(url).port}"}},
        "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
    }
    started, stopping, failures = threading.Event(), threading.Event(), []

    async def serve() -> None:
        broker = Broker(config)
        try:
            await broker.start()
        except BrokerError as error:
            failures.append(error.__cause__ or error)
            return
        finally:
            started.set()
        while not stopping.is_set():
            await asyncio.sleep(0.1)
        await broker.shutdown()

    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    started.wait()
    if failures:
        raise PortTaken(
            f"the embedded broker cannot listen at {url} ({failures[0]}); free the port"
        )
    try:
        yield
    finally:
        stopping.set()
        thread.join(timeout=10)
