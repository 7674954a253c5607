"""One connection to one MQTT 3.1.1 broker, from its start to its end."""

import socket
import ssl
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from protocol.transport.broker import Access, Node
from protocol.transport.link import MAX_PACKET, Outage, Stage

_WINDOW_SECONDS = 15.0
_UNACKNOWLEDGED = 256
_DATE_ERRORS = (9, 10)  # OpenSSL's codes for "not yet valid" and "has expired"


class Session:
    """paho would reconnect in step with every other device, and with a certificate gone stale."""

    def __init__(
        self, node: Node, client_id: str, inbox: str, deliver: Callable[[str, bytes], None]
    ) -> None:
        self.ended = threading.Event()
        self.outage: Outage | None = None
        self._node, self._inbox, self._deliver = node, inbox, deliver
        self._answered, self._window = threading.Event(), threading.Semaphore(_UNACKNOWLEDGED)
        self._hung_up, self._lock = threading.Event(), threading.Lock()
        self._socket: socket.socket | None = None
        self._published = self._acknowledged = 0
        client = self._client = paho.Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            transport="websockets" if node.websocket else "tcp",
            reconnect_on_failure=False,
        )
        client.ws_set_options(node.path or "/mqtt")
        client.on_socket_open, client.on_log = self._on_socket, self._on_log
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_subscribe, client.on_message = self._on_subscribe, self._on_message
        client.on_publish = self._on_publish

    @property
    def is_sending(self) -> bool:
        return self._acknowledged < self._published and not self.ended.is_set()

    def open(self, access: Access, timeout: float) -> bool:
        """Whether it is subscribed now. If not, `outage` says why."""
        self._client.connect_timeout = timeout
        try:
            if self._node.encrypted:
                self._client.tls_set_context(access.tls())
            if access.username:
                self._client.username_pw_set(access.username, access.password)
            self._client.connect(*self._node.address)
            self._client.loop_start()
        except (OSError, UnicodeError) as error:
            self.end(_explain(error))
        if not self._answered.wait(timeout):
            self.end(Outage("TCP", "it did not answer"))
        return not self.ended.is_set()

    def publish(self, topic: str, packet: bytes) -> None:
        """Waits while the broker is behind, so that the sender slows down with it."""
        if not self.ended.is_set() and self._window.acquire(timeout=_WINDOW_SECONDS):
            with self._lock:
                self._published += 1
                self._client.publish(topic, packet, qos=1)

    def end(self, outage: Outage) -> None:
        self.outage = self.outage or outage
        self.ended.set()
        self._answered.set()
        self._window.release()

    def close(self) -> None:
        with self._lock:
            if self._client.disconnect() == paho.MQTT_ERR_SUCCESS:
                self._hung_up.wait(1)
            if self._socket:
                # paho's thread would otherwise wait for a dead link to take its last packets.
                with self._socket, suppress(OSError):
                    self._socket.shutdown(socket.SHUT_RDWR)
            self._client.loop_stop()
            self._client.reinitialise()  # the only way to free its other descriptors now

    # The callbacks only hand over: an exception in one would end paho's thread unnoticed.

    def _on_socket(self, _: Any, __: Any, connection: Any) -> None:
        self._socket = socket.socket(fileno=socket.dup(connection.fileno()))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _on_connect(self, client: paho.Client, _: Any, __: Any, code: ReasonCode, ___: Any) -> None:
        if code.is_failure:
            self.end(Outage("login", f"it refused the connection ({code})"))
        else:
            client.subscribe(self._inbox, qos=1)

    def _on_subscribe(self, _: Any, __: Any, ___: Any, codes: list[ReasonCode], ____: Any) -> None:
        if codes[0].is_failure:
            self.end(Outage("ACL", f"it refused the topic {self._inbox}"))
        self._answered.set()

    def _on_publish(self, *_: Any) -> None:
        self._acknowledged += 1
        self._window.release()

    def _on_message(self, _: Any, __: Any, message: paho.MQTTMessage) -> None:
        # One byte too many is enough for the channel to count it as oversized.
        with suppress(UnicodeDecodeError):
            self._deliver(message.topic, bytes(message.payload[: MAX_PACKET + 1]))

    def _on_log(self, _: Any, __: Any, level: int, text: str) -> None:
        # TLS 1.3 refuses a client after the handshake, and paho tells only its log of that.
        if level == paho.MQTT_LOG_ERR and "alert" in text:
            self.end(Outage("TLS", text.partition("] ")[2].partition(" (_ssl")[0]))

    def _on_disconnect(self, *_: Any) -> None:
        refused = self._node.encrypted and not self._answered.is_set()
        self.end(Outage("TLS" if refused else "TCP", "it closed the connection"))
        self._hung_up.set()


def _explain(error: Exception) -> Outage:
    match error:
        case socket.gaierror() | UnicodeError():
            return Outage("DNS", f"its name is unknown ({error})")
        case ssl.SSLCertVerificationError():
            stage: Stage = "clock" if error.verify_code in _DATE_ERRORS else "TLS"
            return Outage(stage, f"its certificate is not trusted ({error.verify_message})")
        case ssl.SSLError():
            return Outage("TLS", f"the handshake failed ({error.reason or error})")
    return Outage("TCP", str(error))
