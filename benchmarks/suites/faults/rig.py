"""A fleet of real processes, and the faults that can be done to it."""

import random
import resource
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import paho.mqtt.client as paho
from msgspec.structs import replace
from paho.mqtt.enums import CallbackAPIVersion

from benchmarks.processes import Process, mosquitto, python
from benchmarks.proxy import Line, proxy
from benchmarks.simulator import reconfigure
from benchmarks.witness import Installed, News, Sent, trap_file
from coordinator.fleet.embedded_broker import free_address
from protocol.transport.broker import Node
from protocol.transport.memory import Faults
from protocol.wire.ticket import Ticket

DEVICES_PREFIX = "far"
_MISLAID = {
    "lost messages": Faults(drop=0.5),
    "repeated messages": Faults(repeat=0.8),
    "reordered messages": Faults(reorder=0.5),
}
FAULTS = (
    "kill coordinator",
    "cut link",
    "lost messages",
    "kill broker",
    "coordinator's disk full",
    "repeated messages",
    "kill device",
    "slow link",
    "reordered messages",
    "device's disk full",
)
_NEWS = msgspec.json.Decoder(News)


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


class Rig:
    """A fault lasts 1 to 4 s, and `tend` ends it."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.crashes = folder, 0
        self.sent: list[tuple[str, Sent]] = []
        self.installed: set[str] = set()
        self.trapped: dict[str, str] = {}  # by step, the first device that waits before it
        self.command: Process | None = None  # a device's faults strike its `join` or `add` too
        self._random, self._line = random.Random(seed), Line()
        self._cures: list[tuple[float, Callable[[], object]]] = []
        self._down: set[Process] = set()
        with ExitStack() as stack:
            self._start(stack, seed)
            self._stack = stack.pop_all()

    def close(self) -> None:
        if self.command:
            self.command.close()
        self._stack.close()

    @property
    def healed(self) -> bool:
        return not self._cures

    def readdress(self, file: Path) -> None:
        """A ticket's device has to go through the proxy and the relay too."""
        ticket = Ticket.from_bytes(file.read_bytes())
        fleet = replace(ticket.fleet, broker=self._far, topic_prefix=DEVICES_PREFIX)
        file.write_bytes(replace(ticket, fleet=fleet).to_bytes())

    def start_agent(self, name: str) -> None:
        self._start_agent(self._stack, self.folder / "devices" / name)

    def stop_agent(self, name: str) -> None:
        self._agents.pop(name).close()

    def set_trap(self, step: str) -> None:
        """Devices wait before this step, which is over too soon to be hit by chance."""
        self.trapped.pop(step, None)
        trap_file(self.folder / "devices", step).touch()

    def open_trap(self, step: str) -> None:
        trap_file(self.folder / "devices", step).unlink()

    def inject(self, fault: str, device: str) -> None:
        at_device = list(filter(None, [self._agents.get(device), self.command]))
        cure: Callable[[], object]
        match fault:
            case "kill coordinator" | "kill broker" | "kill device":
                victims = {"kill coordinator": [self.coordinator], "kill broker": [self._broker]}
                first, *others = victims.get(fault, at_device)
                for victim in (first, *others):
                    victim.close()
                if first is not self.command:
                    self._down.add(first)
                cure = partial(self._revive, first)
            case "coordinator's disk full" | "device's disk full":
                filled = at_device if fault.startswith("device") else [self.coordinator]
                _limit_files(filled, 0)
                cure = partial(_limit_files, filled, resource.RLIM_INFINITY)
            case "cut link":
                self._line.cut()
                cure = partial(setattr, self._line, "is_cut", False)
            case "slow link":
                self._line.round_trip = 3.0
                cure = partial(setattr, self._line, "round_trip", 0.0)
            case _:
                self.relay.faults = _MISLAID[fault]
                cure = partial(setattr, self.relay, "faults", Faults())
        self._cures.append((time.monotonic() + self._random.uniform(1, 4), cure))

    def tend(self) -> None:
        """End the faults that are due, and restart what has died, as systemd would."""
        for due in [due for due in self._cures if due[0] <= time.monotonic()]:
            self._cures.remove(due)
            due[1]()
        for process in self._processes().values():
            if process not in self._down and (status := process.running.poll()) is not None:
                # `serve` refuses to start without its broker or its disk.
                refused = (
                    status == 1 and process.log and process.log[-1].startswith(b"error: cannot")
                )
                self.crashes += not refused
                process.start()

    def logs(self) -> bytes:
        logs = ((name.encode(), process.log) for name, process in self._processes().items())
        return b"".join(name + b": " + line for name, log in logs for line in log)

    def _processes(self) -> dict[str, Process]:
        return {"broker": self._broker, "coordinator": self.coordinator, **self._agents}

    def _start(self, stack: ExitStack, seed: int) -> None:
        url, configuration = free_address(), self.folder / "mosquitto.conf"
        configuration.write_text(
            f"listener {Node.parse(url).port} 127.0.0.1\nallow_anonymous true\n"
            "set_tcp_nodelay true\nlog_type error\n"
        )
        self._broker = stack.enter_context(closing(mosquitto(configuration, url)))
        self.relay = stack.enter_context(closing(Relay(url, "rescind", seed)))
        far = self._far = stack.enter_context(proxy(url, self._line))
        reconfigure(self.folder, broker=url, devices_broker=far, devices_prefix=DEVICES_PREFIX)
        serve = python("coordinator", "serve", "--dir", self.folder / "fleet")
        self.coordinator = stack.enter_context(closing(Process(serve)))
        self._agents: dict[str, Process] = {}
        for path in sorted(self.folder.glob("devices/*")):
            self._start_agent(stack, path)

    def _start_agent(self, stack: ExitStack, path: Path) -> None:
        agent = Process(python("benchmarks.witness", path), partial(self._hear, path.name))
        self._agents[path.name] = stack.enter_context(closing(agent))

    def _revive(self, process: Process) -> None:
        if process in self._down:
            self._down.remove(process)
            process.start()

    def _hear(self, device: str, line: bytes) -> None:
        with suppress(msgspec.DecodeError):  # cut short by a kill, before anything was sent
            news = _NEWS.decode(line)
            if isinstance(news, Sent):
                self.sent.append((device, news))
            elif isinstance(news, Installed):
                self.installed.add(news.digest)
            else:
                self.trapped.setdefault(news.step, device)


def _limit_files(processes: list[Process], size: int) -> None:
    """With a size of 0 every write fails, which is harsher than a full disk and needs no root."""
    for process in processes:
        if process.running.poll() is None:
            with suppress(ProcessLookupError):
                limits = size, resource.RLIM_INFINITY
                resource.prlimit(process.running.pid, resource.RLIMIT_FSIZE, limits)
