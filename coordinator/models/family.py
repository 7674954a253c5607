"""All that differs between one kind of model and another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from coordinator.extras import require_extra
from coordinator.store.ledger import Balance, Draft
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import Recipe
from coordinator.training.environment import Environment
from edge_sdk.common.learning.runtime import Engine, runtime_for
from protocol.arrays import Ints, Mask
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes, Graphs, Model

Books = Literal["updates", "statistics"]
Widen = Callable[[Ints], Ints]  # an amount in the ledger, for a model with one more class


@dataclass(frozen=True)
class Founding:
    """What a fleet's first model is made from."""

    model: str
    schema: Schema
    classes: Classes
    seed_rows: OwnRows
    source: str  # those rows, as a lineage names them
    recipe: Recipe
    random: np.random.Generator
    compute: str


class ModelFamily(ABC):
    """`status` imports every family, so each loads its heavy libraries only when it works."""

    books: ClassVar[Books]  # what the ledger holds of a device, and so which methods can remove it
    learns_canaries: ClassVar[bool]
    removes_at_once: ClassVar[bool]  # so that waiting for the devices would be most of the time
    needs_own_rows: ClassVar[bool] = True
    holds_rows_back: ClassVar[bool] = True  # on each device, to be judged by

    @abstractmethod
    def recipe(self, model: str) -> Recipe: ...

    @abstractmethod
    def seed_part(self, flows: Flows, random: np.random.Generator) -> Mask:
        """Of the coordinator's rows, those that may shape the model. The others judge it."""

    @abstractmethod
    def found(self, founding: Founding) -> tuple[Draft, Graphs]: ...

    @abstractmethod
    def begin_run(self, env: Environment, *, from_scratch: bool) -> Draft: ...

    @abstractmethod
    def train_round(self, env: Environment, draft: Draft, number: int, rounds: int) -> Draft:
        """The draft after it, which may be another. `number` counts from 0."""

    @abstractmethod
    def widen(self, model: Model) -> tuple[Graphs, Widen]:
        """Make room for one more class, without changing any answer."""

    @abstractmethod
    def largest_reply(self, model: Model) -> int:
        """The bytes that a device may send in one message."""

    @abstractmethod
    def check_rounds(self, rounds: int) -> None:
        """Refuse a run that it could not make."""

    def prepare(self, compute: str) -> None:
        """Refuse a processor that is not there, before any work begins."""
        if compute == "cuda":
            require_extra("coordinator")
            from coordinator.models.neural.network import compute_device

            compute_device(compute)

    def is_blank(self, base: Balance) -> bool:
        """Whether a model on this base calls all flows alike, and so is no standard for another."""
        return False

    def advice(self, base: Balance) -> str:
        """What the operator should know of the model in service, if anything."""
        return ""

    def engine(self, env: Environment) -> Engine:
        return runtime_for(env.model.graphs)
