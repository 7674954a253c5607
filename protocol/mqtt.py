"""The link through an MQTT 3.1.1 broker."""

import contextlib
import queue
import socket
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from protocol.envelope import MAX_PACKET
from protocol.errors import RescindError
from protocol.link import Connected

_CONNECT_SECONDS = 10.0
_QUEUED_PACKETS = 4096


def broker_address(url: str) -> tuple[str, int]:
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "mqtt" and parts.hostname:
            return parts.hostname, parts.port or 1883
    raise RescindError(f"{url!r} is not a broker address; write it as mqtt://HOST:PORT")


class MqttLink:
    """Reconnects by itself. With `patient`, even the first connection may fail."""

    def __init__(self, url: str, client_id: str, inbox: str, *, patient: bool = False) -> None:
        self._inbox = inbox
        self._events: queue.Queue[bytes | Connected] = queue.Queue(_QUEUED_PACKETS)
        self._answered = threading.Event()
        self._problem = "it did not answer"
        client = self._client = paho.Client(CallbackAPIVersion.VERSION2, client_id)
        client.max_queued_messages_set(_QUEUED_PACKETS)
        client.reconnect_delay_set(1, 30)
        client.on_socket_open = _disable_nagle
        client.on_connect = self._on_connect
        client.on_subscribe = self._on_subscribe
        client.on_message = self._on_message
        if patient:
            client.connect_async(*broker_address(url))
            client.loop_start()
        else:
            self._connect_now(url)

    def publish(self, topic: str, packet: bytes) -> None:
        # paho would keep it for later, but what matters is sent again after `Connected`.
        if self._client.is_connected():
            self._client.publish(topic, packet, qos=1)

    def receive(self, timeout: float) -> bytes | Connected | None:
        try:
            return self._events.get(timeout=max(timeout, 0))
        except queue.Empty:
            return None

    def now(self) -> float:
        return time.monotonic()

    def close(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def _connect_now(self, url: str) -> None:
        try:
            self._client.connect(*broker_address(url))
        except (OSError, UnicodeError) as error:
            self._problem = str(error)
        else:
            self._client.loop_start()
            self._answered.wait(_CONNECT_SECONDS)
        if self._problem:
            self.close()
            raise RescindError(
                f"cannot use the broker at {url}: {self._problem}; check that it runs there"
            )

    # The callbacks only hand over: an exception in one would end paho's thread unnoticed.

    def _on_connect(self, client: paho.Client, _: Any, __: Any, code: ReasonCode, ___: Any) -> None:
        if code.is_failure:
            self._problem = f"it refused the connection ({code})"
            self._answered.set()
        else:
            client.subscribe(self._inbox, qos=1)

    def _on_subscribe(self, _: Any, __: Any, ___: Any, codes: list[ReasonCode], ____: Any) -> None:
        self._problem = f"it refused the topic {self._inbox}" if codes[0].is_failure else ""
        self._answered.set()
        self._hand_over(Connected())

    def _on_message(self, _: Any, __: Any, message: paho.MQTTMessage) -> None:
        # One byte too many is enough for the channel to count it as oversized.
        self._hand_over(bytes(message.payload[: MAX_PACKET + 1]))

    def _hand_over(self, event: bytes | Connected) -> None:
        with contextlib.suppress(queue.Full):
            self._events.put_nowait(event)


def _disable_nagle(_: Any, __: Any, connection: Any) -> None:
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
