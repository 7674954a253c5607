"""All that differs between one kind of model and another."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from coordinator.extras import require_extra
from coordinator.store.ledger import Draft, Drafting
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import Recipe
from coordinator.training.environment import Environment
from edge_sdk.common.learning.runtime import Engine, runtime_for
from protocol.arrays import Floats, Ints, Mask, one_hot
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes, Graphs, Model

Books = Literal["updates", "statistics"]
Widen = Callable[[Ints], Ints]  # an amount in the ledger, for a model with one more class
Progress = Callable[[str, float], None]  # an activity, and the share of it that is done


def unseen(activity: str, share: float) -> None:
    """Progress that nobody watches."""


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
    progress: Progress = unseen


@dataclass(frozen=True)
class Mistakes:
    """Flows that the model in service got wrong."""

    model: Model
    flows: Flows
    given: Ints
    right: Ints

    def directions(self) -> Floats:
        """By flow and class: the lead of the given class over the right one."""
        classes = len(self.model.classes.names)
        return one_hot(self.given, classes) - one_hot(self.right, classes)


@dataclass(frozen=True)
class Attribution:
    leads: dict[str, float]  # what each owner in the ledger adds to the wrong answers' lead
    is_taught: bool  # whether anybody did teach them
    suspects: list[str] | None = None  # None if this kind of model can only rank
    contradiction: tuple[str, str] | None = None  # owners that hold them as answered, and as right


@dataclass(frozen=True)
class Disagreement:
    """Two owners give different classes to rows that the model cannot tell apart."""

    owners: tuple[str, str]
    labels: tuple[int, int]
    rows: int


class ModelFamily(ABC):
    """`status` imports every family, so each loads its heavy libraries only when it works."""

    books: ClassVar[Books]  # what the ledger holds of a device, and so which methods can remove it
    learns_canaries: ClassVar[bool]
    removes_at_once: ClassVar[bool]  # so that waiting for the devices would be most of the time
    needs_own_rows: bool = True  # for the methods below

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

    @abstractmethod
    def attribute(
        self, ledger: Drafting, mistakes: Mistakes, paused: set[str], compute: str
    ) -> Attribution: ...

    def can_train(self, env: Environment) -> bool:
        """Whether enough devices are online for a run that nobody has asked for."""
        return env.has_quorum()

    def can_remove(self, env: Environment) -> bool:
        """Whether enough devices are online for a removal."""
        return not env.awaits_quorum()

    def can_start_from(self, seed: OwnRows) -> bool:
        return bool(seed.labels) or not self.needs_own_rows

    def can_go_on_with(self, own_rows: OwnRows, excluded: list[int]) -> bool:
        """Whether so few seed or validation rows will do, after a removal of others."""
        return len(set(own_rows.labels) - set(excluded)) >= 2 or not self.needs_own_rows

    def divide(self, flows: Flows, random: np.random.Generator) -> Mask:
        """Like `seed_part`, for a new fleet. It refuses rows that are too few to begin with."""
        if self.needs_own_rows and not len(flows):
            raise InvalidInput(
                "this model needs rows at the coordinator; give --data, or use forest"
            )
        seed = self.seed_part(flows, random)
        if self.needs_own_rows and (seed.all() or not seed.any()):
            raise InvalidInput(
                "there are too few distinct rows to keep any for validation; add more"
            )
        return seed

    def stand_in(self, seed: OwnRows, classes: Classes) -> OwnRows | None:
        """Rows to repeat a removal with, if a restore finds no seed row left and needs one."""
        return None

    def after_refitting(self, seed_rows: int) -> str:
        """What the operator must know if a restore has had to fit the base anew."""
        return ""

    def paused(self, ledger: Drafting, classes: Classes, owners: set[str]) -> Draft | None:
        """The model without what just these owners gave, if it can be put back later."""
        return None

    def disagreements(self, ledger: Drafting, draft: Draft, classes: Classes) -> list[Disagreement]:
        return []

    def prepare(self, compute: str) -> None:
        """Refuse a processor that is not there, before any work begins."""
        if compute == "cuda":
            require_extra("coordinator")
            from coordinator.models.neural.network import compute_device

            compute_device(compute)

    def is_blank(self, ledger: Drafting, model: Model) -> bool:
        """Whether the model in service has learned nothing, and so is no standard for another."""
        return False

    def advice(self, ledger: Drafting, model: Model) -> str:
        """What the operator should know of the model in service, if anything."""
        return ""

    def engine(self, env: Environment) -> Engine:
        return runtime_for(env.model.graphs)
