"""A whole fleet in one thread: the production code, over the in-memory link."""

import dataclasses
import random
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from coordinator.data.dataset import Dataset
from coordinator.fleet import enrolment
from coordinator.fleet.pki import broker_files, credentials
from coordinator.fleet.pki.broker_choice import BrokerChoice
from coordinator.models import family_of
from coordinator.requests.intake import Intake
from coordinator.service import publishing
from coordinator.service.founding import found
from coordinator.service.loop import Service
from coordinator.store.folder import Store
from coordinator.store.records import Recipe, Request, Run
from coordinator.unlearning.method import Method
from coordinator.unlearning.registry import METHODS
from edge_sdk.agent import joining
from edge_sdk.agent.loop import Agent
from edge_sdk.agent.worker import Worker
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.labels import classified
from edge_sdk.store import adding, withdrawing
from edge_sdk.store.folder import DeviceStore
from protocol.crypto.keys import Identity
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.transport.memory import Faults, MemoryBroker
from protocol.wire.topics import COORDINATOR


class Simulator:
    """Opens `folder/fleet` and `folder/devices/*`. Without faults, a seed fixes every result."""

    def __init__(
        self,
        folder: Path,
        seed: int,
        *,
        faults: Faults | None = None,
        methods: Mapping[str, Method] = METHODS,
        withdrawal_method: str = "auto",
    ) -> None:
        self.folder, self.broker = folder, MemoryBroker(faults, seed)
        self.store = Store(folder / "fleet")
        # Reopening with the same seed must not repeat the secrets that were drawn before.
        history = self.store.database.execute("SELECT count(*) FROM log")
        self._entropy = random.Random(f"{seed} {history}").randbytes
        self._topics = self.store.config.fleet.topics
        self._link = self.broker.connect(self._topics.inbox(COORDINATOR))
        self.service = Service(
            self.store,
            self._link,
            entropy=self._entropy,
            methods=methods,
            withdrawal_method=withdrawal_method,
        )
        self.intake = Intake(self.store, self._entropy)
        self._link.actor = self.service.dispatcher.pump
        self.devices = {path.name: DeviceStore(path) for path in sorted(folder.glob("devices/*"))}
        self.agents: dict[str, Agent] = {}
        for name in self.devices:
            self.start(name)
        self.service.idle(1)

    @classmethod
    def create(
        cls,
        folder: Path,
        dataset: Dataset,
        seed: int,
        *,
        model: str = "edge",
        recipe: Recipe | None = None,
    ) -> "Simulator":
        found(
            folder / "fleet",
            dataset,
            model=model,
            broker=BrokerChoice.of("mqtt://127.0.0.1"),
            topic_prefix="rescind",
            compute="auto",
            recipe=recipe,
            entropy=random.Random(seed).randbytes,
        )
        return cls(folder, seed)

    @classmethod
    def copy_of(cls, original: Path, folder: Path, seed: int, **options: Any) -> "Simulator":
        shutil.copytree(original, folder)
        return cls(folder, seed, **options)

    @property
    def model(self) -> Model:
        return self.store.model

    def change_recipe(self, **changes: Any) -> None:
        self.store.config = replace(self.store.config, recipe=replace(self.store.recipe, **changes))

    def join(self, name: str, flows: Flows, *, replace: bool = False) -> None:
        ticket = enrolment.enroll(self.store, name, replace=replace, entropy=self._entropy)
        folder, link = self.folder / "devices" / name, self.broker.connect(self._topics.inbox(name))
        joining.join(ticket, folder, link, Identity(self._entropy(32)), timeout=600)
        self.devices[name] = DeviceStore(folder)
        self.add(name, flows)
        self.start(name)

    def reimage(self, name: str, flows: Flows) -> None:
        """The device loses its folder, and joins again under its name."""
        if name in self.agents:
            self.stop(name)
        self.devices[name].database.close()
        shutil.rmtree(self.devices[name].folder)
        self.join(name, flows, replace=True)

    def add(self, name: str, flows: Flows) -> None:
        device, (_, labels) = self.devices[name], classified(_batch(flows), self.model.classes)
        live = ~np.isin(labels, self.model.classes.masked)
        names = self.model.classes.names
        batches = [(flows[live], labels[live])]
        adding.admit(device, lambda: self.model, names, batches, again=True, relabel=True)

    def start(self, name: str, worker: Callable[[DeviceStore], Worker] = Worker) -> None:
        link = self.broker.connect(self._topics.inbox(name))
        self.agents[name] = Agent(self.devices[name], link, worker(self.devices[name]))
        link.actor = self.agents[name].step

    def stop(self, name: str) -> None:
        self.agents.pop(name).channel.link.close()

    def train(
        self,
        rounds: int | None = None,
        *,
        from_scratch: bool = False,
        hold: bool = False,
        switch_to: str = "",
    ) -> Run:
        recipe = family_of(switch_to).recipe(switch_to) if switch_to else self.store.recipe
        number, rounds = self.store.runs.next_number(), rounds or recipe.rounds
        self.store.runs[number] = Run(number, rounds, from_scratch, hold=hold, switch_to=switch_to)
        self.settle()
        return self.store.runs[number]

    def promote(self) -> None:
        publishing.promote(self.store)
        self.settle()

    def forget(
        self,
        names: Sequence[str],
        *,
        method: str = "auto",
        compromised: bool = False,
        strict: bool = False,
    ) -> Request:
        number = self.intake.forget_devices(
            names, method=method, compromised=compromised, strict=strict
        )
        self.settle()
        return self.store.requests[number]

    def forget_class(self, name: str, *, method: str = "auto") -> Request:
        number = self.intake.forget_class(name, method=method, strict=False)
        self.settle()
        return self.store.requests[number]

    def ask_to_withdraw(self, name: str, rows: Flows | None = None) -> int:
        """The number of the request, which is received but not yet served."""
        device = self.devices[name]
        if rows is None:
            asked = withdrawing.withdraw_device(device)
        else:
            asked = withdrawing.withdraw_rows(device, [_batch(rows)])
        while not device.withdrawals[asked].request:
            self.service.idle(1)
        return device.withdrawals[asked].request

    def withdraw(self, name: str, rows: Flows | None = None, *, escalate: bool = True) -> Request:
        """Without `escalate`, the request is left waiting if `arfu` does not serve it."""
        number = self.ask_to_withdraw(name, rows)
        while not escalate and not self.store.requests[number].removal:
            if "arfu" not in self.store.requests[number].plan:
                return self.store.requests[number]
            self.service.work()
        self.settle()
        return self.store.requests[number]

    def settle(self) -> None:
        """Work until nothing is queued, then let the news spread."""
        self.service.idle(1)
        while self.service.work():
            pass
        self.service.idle(1 if self.broker.faults == Faults() else 120)

    def close(self) -> None:
        self.store.database.close()
        for device in self.devices.values():
            device.database.close()


def unaudited(method: Method) -> Method:
    """Its own result is deployed, whatever the checks say."""
    policy = dataclasses.replace(method.policy, required=dict.fromkeys(method.policy.required, ()))
    return dataclasses.replace(method, policy=policy)


def reconfigure(
    folder: Path,
    *,
    broker: str,
    devices_broker: str | Mapping[str, str] = "",
    devices_prefix: str = "",
) -> None:
    """Point a closed simulation at a real broker, with certificates if that has TLS."""
    store = Store(folder / "fleet")
    with closing(store.database):
        fleet = replace(store.config.fleet, broker=broker)
        store.config = replace(store.config, fleet=fleet)
        store.credentials = credentials.first_credentials(fleet.id, BrokerChoice.of(broker))
        broker_files.refresh(store)
        for device in map(DeviceStore, folder.glob("devices/*")):
            name = device.profile.name
            url = devices_broker if isinstance(devices_broker, str) else devices_broker[name]
            known = replace(
                fleet, broker=url or broker, topic_prefix=devices_prefix or fleet.topic_prefix
            )
            with closing(device.database), store.members.edit(name) as member:
                device.fleet = known
                device.accesses["access"] = credentials.for_ticket(store, member, "", "")


def _batch(flows: Flows) -> Batch:
    return Batch("the simulation", flows, list(range(1, len(flows) + 1)))
