"""One connection to one MQTT 3.1.1 broker, from its start to its end."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from protocol.transport import outages
from protocol.transport.broker import Access, Node
from protocol.transport.dialling import dial
from protocol.transport.link import GONE, KEEP_ALIVE, MAX_PACKET, Outage
from protocol.transport.pace import Pace

_WINDOW_SECONDS = 15.0
_TICK = 1.0
# Counted, not timed: a process that was held up has not listened.
_TICKS_TO_ASK, _TICKS_OF_GRACE, _TICKS_OF_SILENCE = 2, 4, 120


class Unacknowledged:
    """Packets go by MQTT's identifiers."""

    def __init__(self) -> None:
        self.acknowledged = 0
        self._change = threading.Condition()
        self._waiting: dict[int, int] = {}  # the place of each among all that were sent
        self._early: set[int] = set()  # acknowledged before their sender had noted them
        self._sent, self._abandoned = 0, False

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def oldest(self) -> int | None:
        """Its place, which unlike its identifier is never used again."""
        with self._change:
            return next(iter(self._waiting.values()), None)

    def await_room(self, window: int, timeout: float) -> bool:
        with self._change:
            return self._change.wait_for(lambda: self._abandoned or len(self) < window, timeout)

    def add(self, identifier: int) -> None:
        with self._change:
            self._sent += 1
            if identifier in self._early:
                self._early.remove(identifier)
            else:
                self._waiting[identifier] = self._sent

    def acknowledge(self, identifier: int) -> None:
        with self._change:
            self.acknowledged += 1
            if self._waiting.pop(identifier, None) is None:
                self._early.add(identifier)
            self._change.notify()

    def abandon(self) -> None:
        """Nobody waits for room any longer."""
        with self._change:
            self._abandoned = True
            self._change.notify_all()


class _Client(paho.Client):
    node: Node

    def _create_socket_connection(self) -> socket.socket:
        """paho's own needs another library for a proxy, and ignores the proxy without it."""
        return dial(self.node, self.connect_timeout)


class Session:
    """paho would reconnect in step with every other device, and with a certificate gone stale."""

    def __init__(
        self,
        node: Node,
        client_id: str,
        inbox: str,
        deliver: Callable[[str, bytes], None],
        pace: Pace | None = None,
    ) -> None:
        self.ended = threading.Event()
        self.outage: Outage | None = None
        self.unacknowledged = Unacknowledged()
        self._node, self._inbox, self._deliver = node, inbox, deliver
        self._pace = pace or Pace(node.rate)
        self._answered, self._hung_up = threading.Event(), threading.Event()
        self._lock = threading.Lock()
        self._socket: socket.socket | None = None
        self._dot = "."  # as this broker lets a topic spell it
        self._last_subscription, self._deliveries = 0, 0
        client = self._client = _Client(
            CallbackAPIVersion.VERSION2,
            client_id,
            transport="websockets" if node.websocket else "tcp",
            reconnect_on_failure=False,
        )
        client.node = node
        client.ws_set_options(node.resource)
        client.on_socket_open, client.on_log = self._on_socket, self._on_log
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_subscribe, client.on_message = self._on_subscribe, self._on_message
        client.on_publish = self._on_publish

    @property
    def is_sending(self) -> bool:
        return bool(self.unacknowledged) and not self.ended.is_set()

    def open(
        self, access: Access, timeout: float, will: str = "", keep_alive: int = KEEP_ALIVE
    ) -> bool:
        """Whether it is subscribed now. If not, `outage` says why. `will` is a topic."""
        self._client.connect_timeout = timeout
        try:
            if self._node.encrypted:
                self._client.tls_set_context(access.tls(self._node.alpn))
            if access.username:
                self._client.username_pw_set(access.username, access.password or None)
            if will:
                self._client.will_set(will, GONE, qos=1)
            self._client.connect(*self._node.address, keep_alive)
            self._client.loop_start()
        except (OSError, UnicodeError) as error:
            self.end(outages.explain(error))
        if not self._answered.wait(timeout):
            self.end(Outage("TCP", "it did not answer"))
        return not self.ended.is_set()

    def publish(self, topic: str, packet: bytes) -> None:
        """Waits while the broker is behind, so that the sender slows down with it."""
        has_room = self.unacknowledged.await_room(self._pace.window, _WINDOW_SECONDS)
        if has_room and not self.ended.is_set() and not self.ended.wait(self._pace.take_turn()):
            with self._lock:
                sent = self._client.publish(topic.replace(".", self._dot), packet, qos=1)
                self.unacknowledged.add(sent.mid)

    def watch(self) -> None:
        """Until it ends, which it does if a packet stays unacknowledged: paho would wait for ever.

        No timeout suits both a fast link and one where a packet takes a minute. So it subscribes
        again, and if the broker answers that but not the earlier packet, it has dropped the packet.
        """
        watched, question, deliveries = None, None, 0
        waited = overtaken = silent = 0
        while not self.ended.wait(_TICK):
            oldest = self.unacknowledged.oldest
            if oldest is None or oldest != watched:
                watched, question = oldest, None
                waited = overtaken = silent = 0
                continue
            waited += 1
            overtaken += question == self._last_subscription
            silent, deliveries = (
                silent + 1 if deliveries == self._deliveries else 0,
                self._deliveries,
            )
            if waited == _TICKS_TO_ASK:
                question = self._subscribe()
            elif overtaken == _TICKS_OF_GRACE:
                self.end(outages.DROPS)
            elif silent == _TICKS_OF_SILENCE:
                self.end(outages.SILENCE)

    def end(self, outage: Outage) -> None:
        self.outage = self.outage or outage
        self.ended.set()
        self._answered.set()
        self.unacknowledged.abandon()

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

    def _subscribe(self) -> int | None:
        return self._client.subscribe(self._inbox.replace(".", self._dot), qos=1)[1]

    # The callbacks only hand over: an exception in one would end paho's thread unnoticed.

    def _on_socket(self, _: Any, __: Any, connection: Any) -> None:
        self._socket = socket.socket(fileno=socket.dup(connection.fileno()))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def _on_connect(self, _: Any, __: Any, ___: Any, code: ReasonCode, ____: Any) -> None:
        if code.is_failure:
            self.end(Outage("login", f"it refused the connection ({code})"))
        else:
            self._subscribe()

    def _on_subscribe(self, _: Any, __: Any, mid: int, codes: list[ReasonCode], ___: Any) -> None:
        self._last_subscription = mid
        if not codes[0].is_failure:
            self._answered.set()
        elif self._dot == "." and "." in self._inbox and not self._answered.is_set():
            self._dot = "_"  # NATS 2.9 takes no dots. Every member finds that out, and does this
            self._subscribe()
        else:
            self.end(Outage("ACL", f"it refused the topic {self._inbox}"))

    def _on_publish(self, _: Any, __: Any, mid: int, *___: Any) -> None:
        self.unacknowledged.acknowledge(mid)

    def _on_message(self, _: Any, __: Any, message: paho.MQTTMessage) -> None:
        self._deliveries += 1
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
