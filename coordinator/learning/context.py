"""What training and unlearning work with while the coordinator serves."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from coordinator.comms.dispatch import Dispatcher, Patience
from coordinator.learning.metrics import Answers
from coordinator.networks.engine import engine_for
from coordinator.networks.network import Network
from coordinator.state.ledger import Draft
from coordinator.state.own_rows import NO_SEED_ROWS
from coordinator.state.records import Member, Recipe
from coordinator.state.store import Store
from edge_sdk.runtime import Engine
from edge_sdk.training import Examples
from protocol.encoder import Encoder
from protocol.errors import RescindError
from protocol.tensors import Tensor


@dataclass
class Context:
    store: Store
    fleet: Dispatcher
    device: torch.device
    random: np.random.Generator
    on_progress: Callable[[str, float], None] = field(default=lambda activity, share: None)
    waits: dict[int, str] = field(default_factory=dict)  # why a request in hand is held back
    shadows: dict[bytes, list[Tensor]] = field(default_factory=dict)  # by what has shaped them
    patience: Patience = field(default_factory=lambda: Patience(lambda _: False))
    _network: Network | None = None

    @property
    def network(self) -> Network:
        """Built late: on a CPU, most work on a user's model goes on if its code is lost."""
        model, name = self.store.model, self.store.config.network
        if self._network is None or self._network.classes != self.classes:
            network = Network(name, model.encoder.shape, self.classes, self.device)
            if network.size != model.graphs.parameters:
                raise RescindError(f"the model {name} has changed since `init`; restore it")
            self._network = network
        return self._network

    @property
    def engine(self) -> Engine:
        return engine_for(self.store.model.graphs, self.device, lambda: self.network)

    @property
    def classes(self) -> int:
        return len(self.store.model.classes.names)

    @property
    def recipe(self) -> Recipe:
        return self.store.config.recipe

    def progress(self, activity: str, share: float) -> None:
        """Long computations call this often: it is also their turn to answer devices."""
        self.on_progress(activity, share)
        self.fleet.pump()

    def seed(self) -> int:
        return int(self.random.integers(2**32))

    def seed_rows(self, encoder: Encoder) -> Examples:
        rows = self.store.own_rows.examples("seed", encoder).without(self.store.excluded_classes())
        if not len(rows):
            raise RescindError(NO_SEED_ROWS)
        return rows

    def validation_rows(self, encoder: Encoder) -> Examples:
        rows = self.store.own_rows.examples("validation", encoder)
        return rows.without(self.store.excluded_classes())

    def answers(self, draft: Draft) -> Answers:
        """On the validation rows of the classes that stay."""
        classes = self.store.model.classes.masking(self.store.excluded_classes())
        return Answers.of(self.engine, draft.weights, self.validation_rows(draft.encoder), classes)

    def active(self) -> list[Member]:
        return [m for m in self.store.members.values() if m.state == "active" and not m.revoked]

    def present(self) -> list[Member]:
        """Active devices that hold rows and can take a task now."""
        current = self.fleet.roster.current
        return [m for m in self.active() if m.name in current and any(m.counts) and not m.hindrance]

    def call_quorum(self) -> bool:
        """Whether a quorum of the devices that hold rows answers a roll call."""
        self.fleet.roll_call([member.name for member in self.active()])
        holders = min(sum(any(m.counts) for m in self.active()), self.recipe.devices_per_round)
        return len(self.present()) >= max(1, self.recipe.quorum * holders)
