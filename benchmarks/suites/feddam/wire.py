"""A class request over a real broker, with every byte on the devices' sockets counted."""

import dataclasses
import secrets
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.proxy import Line, proxy
from benchmarks.simulator import reconfigure
from benchmarks.workspace import Figures, Workspace
from coordinator.fleet.embedded_broker import embedded_broker, free_address
from coordinator.requests.intake import Intake
from coordinator.service.loop import Service
from coordinator.status import concerns
from coordinator.store.folder import Store
from coordinator.training.environment import Environment
from coordinator.unlearning.feddam.method import feddam
from coordinator.unlearning.feddam.profiles import Profile
from coordinator.unlearning.method import Candidate, Job
from coordinator.unlearning.registry import METHODS
from edge_sdk import Device
from protocol.transport.mqtt import MqttLink
from protocol.wire.topics import COORDINATOR

_TIMEOUT_SECONDS = 300.0


def measure(space: Workspace, trained: Path, name: str, profile: Profile) -> Figures:
    """Each packet is on one device's socket, so it counts once, for its one receiver."""
    line, method, marks = Line(), feddam(profile), []

    def run(job: Job, env: Environment) -> Candidate:
        candidate = method.run(job, env)
        marks.append(line.bytes)
        return candidate

    with space.scratch(trained) as folder, ExitStack() as stack:
        broker = free_address()
        stack.enter_context(embedded_broker(broker))
        metered = stack.enter_context(proxy(broker, line))
        reconfigure(folder, broker=broker, devices_broker=metered)
        store = Store(folder / "fleet")
        stack.enter_context(closing(store.database))
        link = MqttLink(broker, COORDINATOR, store.config.fleet.topics.inbox(COORDINATOR))
        methods = METHODS | {"feddam": dataclasses.replace(method, run=run)}
        service = Service(store, stack.enter_context(closing(link)), methods=methods)
        for device in space.rows:
            stack.enter_context(Device(folder / "devices" / device))
        service.dispatcher.await_current(list(space.rows))
        online, start = len(service.dispatcher.roster.current), line.bytes
        number = Intake(store, secrets.token_bytes).forget_class(name, method="auto", strict=False)
        while "feddam" in store.requests[number].plan and service.work():
            pass
        removal, deadline = (
            store.requests[number].removal,
            service.dispatcher.now() + _TIMEOUT_SECONDS,
        )
        while concerns.status(store).unconfirmed and service.dispatcher.now() < deadline:
            service.idle(1)
        if removal is None or online < len(space.rows) or concerns.status(store).unconfirmed:
            return {}
        return {
            "request_bytes": marks[0] - start,
            "deployment_bytes": line.bytes - marks[0],
            **{key: value for check in removal.checks for key, value in check.figures.items()},
        }
