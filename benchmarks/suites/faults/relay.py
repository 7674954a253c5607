"""Carry packets between the devices' topics and the coordinator's, and mislay them if asked."""

import random
import threading
from collections import Counter
from typing import Any

import paho.mqtt.client as paho
from paho.mqtt.enums import CallbackAPIVersion

from protocol.transport.broker import Node
from protocol.transport.memory import Faults

DEVICES_PREFIX = "far"


class Relay:
    def __init__(self, broker: str, prefix: str, seed: int) -> None:
        self.faults, self.mislaid = Faults(), 0
        self.carried = Counter[str]()  # packets to and from each device
        self._across = {prefix: DEVICES_PREFIX, DEVICES_PREFIX: prefix}
        self._random = random.Random(seed)
        client = self._client = paho.Client(CallbackAPIVersion.VERSION2)
        self._topics = [(f"{prefix}/+/down/+", 1), (f"{DEVICES_PREFIX}/+/up/+", 1)]
        client.on_connect, client.on_message = self._subscribe, self._forward
        client.reconnect_delay_set(1, 1)
        client.connect(*Node.parse(broker).address)
        client.loop_start()

    def close(self) -> None:
        self._client.disconnect()
        self._client.loop_stop()

    def _subscribe(self, *_: Any) -> None:
        self._client.subscribe(self._topics)

    def _forward(self, client: paho.Client, _: Any, message: paho.MQTTMessage) -> None:
        prefix, _, rest = message.topic.partition("/")
        packet, chance = (f"{self._across[prefix]}/{rest}", message.payload, 1), self._random.random
        self.carried[rest.rpartition("/")[2]] += 1
        if chance() < self.faults.drop:
            pass
        elif chance() < self.faults.repeat:
            client.publish(*packet)
            threading.Timer(3 * chance(), client.publish, packet).start()
        elif chance() < self.faults.reorder:
            threading.Timer(3 * chance(), client.publish, packet).start()
        else:
            client.publish(*packet)
            return
        self.mislaid += 1
