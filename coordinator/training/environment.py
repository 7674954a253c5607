"""What an algorithm works with. It offers no store, no key and no canary."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import msgspec
import numpy as np
from msgspec.structs import replace

from coordinator.fleet.dispatcher import Dispatcher, Poll, Timeout
from coordinator.store.folder import Store
from coordinator.store.ledger import Draft, Drafting
from coordinator.store.own_rows import NO_SEED_ROWS, OwnRows
from coordinator.store.records import Member, Recipe
from coordinator.training import release
from coordinator.training.aggregation import Aggregate, clipped_gradients, clipped_mean
from coordinator.training.metrics import Predictions
from edge_sdk.common.learning.runtime import Engine, Votes
from edge_sdk.common.learning.training import MOST_IN_MEMORY, Examples
from protocol.arrays import Ints
from protocol.errors import Rejected, Unavailable, WrongState
from protocol.model.encoder import Encoder, Schema
from protocol.model.manifest import Model, Unreleased
from protocol.parsing import unpack
from protocol.receipts.selector import Selector
from protocol.wire.steps import Step, Tally, Train

T = TypeVar("T")


class NoQuorum(Unavailable):
    """Too few devices answered."""


class DeviceFault(Unavailable):
    """The device vanished or broke the protocol, so the request must go on without it."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"the device dropped out: {problem}")


@dataclass(frozen=True)
class Participant:
    """A device, as it was when the algorithm asked."""

    name: str
    pseudonym: str  # which owns its ledger entry
    source: str  # its present rows, as a lineage names them; empty once it is removed
    class_counts: list[int]
    is_reachable: bool  # neither revoked nor removed
    is_paused: bool = False
    key: bytes = b""  # the public one, with which it signs

    @classmethod
    def of(cls, member: Member) -> "Participant":
        reachable = not member.revoked and member.state != "removed"
        source = member.source if member.canaries else ""
        key = member.keys.signing if member.keys else b""
        return cls(
            member.name, member.pseudonym, source, member.counts, reachable, member.paused, key
        )

    def counts(self, classes: int, excluded: list[int]) -> Ints:
        """Scaled down to the most rows that a device can train on."""
        counts = np.zeros(classes)
        counts[: len(self.class_counts)] = self.class_counts
        counts[excluded] = 0
        return np.ceil(counts * min(1, MOST_IN_MEMORY / max(counts.sum(), 1))).astype(np.int64)


class Switch(NamedTuple):
    """The model that a run works on in place of the one in service, as it begins."""

    model: Model
    recipe: Recipe


class Supposition(NamedTuple):
    """What a trial takes to have been asked."""

    gone: Collection[str] = ()  # devices
    label: int | None = None
    order: Selector | None = None
    seed_rows: OwnRows | None = None  # that the order would leave


class Environment:
    """A request may arrive at any time, so rows and devices are read afresh at every call."""

    def __init__(
        self,
        store: Store,
        dispatcher: Dispatcher,
        random: np.random.Generator,
        *,
        engine: Callable[["Environment"], Engine],
        compute: str,
        aggregate: Aggregate = clipped_mean,
    ) -> None:
        self.random, self.compute, self.aggregate = random, compute, aggregate
        self.aggregate_gradients: Aggregate = clipped_gradients
        self.ledger = Drafting(store.database)
        self.fleet_id, self.rare_classes = store.config.fleet.id, store.config.rare
        self.on_progress: Callable[[str, float], None] = lambda activity, share: None
        self.waits: dict[int, str] = {}  # why a request in hand is held back
        self.timeout = Timeout(lambda _: False)
        self.switch: Switch | None = None
        self.cache: dict[str, tuple[Hashable, Any]] = {}
        self._supposed = Supposition()
        self._store, self._dispatcher, self._engine = store, dispatcher, engine

    # The model and the coordinator's own rows

    @property
    def model(self) -> Model:
        """The one in service, unless a run is switching to another."""
        return self.switch.model if self.switch else self._store.model

    @property
    def schema(self) -> Schema:
        return self.model.encoder.schema

    @property
    def engine(self) -> Engine:
        return self._engine(self)

    @property
    def recipe(self) -> Recipe:
        return self.switch.recipe if self.switch else self._store.recipe

    @property
    def classes(self) -> int:
        return len(self.model.classes.names)

    @property
    def own_source(self) -> str:
        return self._store.own_source

    def excluded_classes(self) -> list[int]:
        """Forgotten, or under a request to be."""
        excluded, label = self._store.excluded_classes(), self._supposed.label
        return excluded if label is None else sorted({*excluded, label})

    def distrusted_sources(self) -> set[str]:
        unfinished = self._store.requests.unfinished()
        return {source for r in unfinished if r.asked.compromised for source in r.sources}

    def raw_seed_rows(self) -> OwnRows:
        """For fitting an encoder or growing trees. There may be none."""
        return (self._supposed.seed_rows or self._store.own_rows["seed"]).without(
            self.excluded_classes()
        )

    def seed_rows(self, encoder: Encoder, *, with_excluded: bool = False) -> Examples:
        rows = self._store.own_rows.examples("seed", encoder)
        if not len(rows := rows if with_excluded else rows.without(self.excluded_classes())):
            raise WrongState(NO_SEED_ROWS)
        return rows

    def validation_rows(self, encoder: Encoder) -> Examples:
        return self._store.own_rows.examples("validation", encoder).without(self.excluded_classes())

    def predictions(self, draft: Draft) -> Predictions:
        """On the validation rows of the classes that stay."""
        rows, classes = self.validation_rows(draft.encoder), self.model.classes
        engine = Votes(self.classes) if draft.encoder.forest else self.engine
        return Predictions.of(engine, draft.weights, rows, classes.masking(self.excluded_classes()))

    def preview(self, draft: Draft) -> Unreleased:
        """As devices would get it, but unsigned."""
        masked = [] if self._supposed.label is None else [self._supposed.label]
        model = release.successor(self._store, draft, self.model.classes.masking(masked))
        return Unreleased(model.description, model.parts)

    # The devices

    def active(self) -> list[Participant]:
        return list(map(Participant.of, self._active()))

    def is_active(self, name: str) -> bool:
        return self.is_staying(name) and _may_work(self._store.members[name])

    def is_unchanged(self, device: Participant) -> bool:
        """Whether it is still active, and no request has covered any of its rows since."""
        name = device.name
        return self.is_active(name) and self._store.members[name].source == device.source

    def staying(self) -> list[Participant]:
        """The active devices, and those that are revoked or owe an erasure, but are not leaving."""
        return list(map(Participant.of, self._staying()))

    def is_staying(self, name: str) -> bool:
        return self._stays(self._store.members[name])

    def paused(self) -> set[str]:
        """Their pseudonyms."""
        return {each.pseudonym for each in self._store.members_in_brief.values() if each.paused}

    def present(self) -> list[Participant]:
        """Active devices that hold rows and can take a task now."""
        online = map(self._store.members.__getitem__, sorted(self._dispatcher.roster.current))
        return [Participant.of(member) for member in online if self.can_take_part(member)]

    def can_take_part(self, member: Member) -> bool:
        is_able = any(member.counts) and not (member.hindrance or member.paused)
        return is_able and self._stays(member) and _may_work(member)

    @contextmanager
    def supposing(self, supposition: Supposition) -> Iterator[None]:
        """For a trial. Drafts stay in memory."""
        self._supposed, self.ledger.may_spill = supposition, False
        try:
            yield
        finally:
            self._supposed, self.ledger.may_spill = Supposition(), True

    def is_online(self, name: str) -> bool:
        return name in self._dispatcher.roster.current

    def roll_call(self, names: list[str]) -> bool:
        """Whether all of them answer."""
        self._dispatcher.roll_call(names)
        return all(map(self.is_online, names))

    def call_quorum(self) -> bool:
        """Whether a quorum of the devices that hold rows answers a roll call."""
        self.roll_call([member.name for member in self._active()])
        return self.has_quorum()

    def has_quorum(self) -> bool:
        holders = min(self._holders(), self.recipe.devices_per_round)
        return len(self.present()) >= max(1, self.recipe.quorum * holders)

    def awaits_quorum(self) -> bool:
        """It lacks one, and there are devices whose return would make it."""
        return not self.has_quorum() and self._holders() > 0

    def await_devices(self) -> None:
        self._dispatcher.await_current([member.name for member in self._active()])

    def asking(
        self,
        steps: Mapping[str, Step],
        parse: Callable[[bytes], T],
        seed: int,
        *,
        vital: bool = False,
        timeout: Timeout | None = None,
    ) -> AbstractContextManager[Poll[T]]:
        """As `Dispatcher.asking`."""
        steps = {name: self._completed(name, step) for name, step in steps.items()}
        excluded = self.excluded_classes()
        return self._dispatcher.asking(steps, parse, seed, excluded, vital=vital, timeout=timeout)

    def ask(
        self,
        steps: Mapping[str, Step],
        parse: Callable[[bytes], T],
        seed: int,
        timeout: Timeout | None = None,
    ) -> dict[str, T]:
        """The replies of those who gave one."""
        with self.asking(steps, parse, seed, timeout=timeout) as poll:
            return poll.answers

    @contextmanager
    def asking_all(self, steps: Mapping[str, Step], reply: type[T]) -> Iterator[dict[str, T]]:
        """The replies are there after the block. Every device has to give one."""
        decoder = msgspec.msgpack.Decoder(reply)
        with self.asking(
            steps, lambda data: unpack(data, decoder), self.seed(), vital=True, timeout=self.timeout
        ) as poll:
            yield poll.answers
        for problem in poll.refusals.values():
            raise DeviceFault(problem)

    def ask_all(self, steps: Mapping[str, Step], reply: type[T]) -> dict[str, T]:
        with self.asking_all(steps, reply) as replies:
            return replies

    def note_counting(self, devices: list[Participant]) -> int:
        """The serial of a task whose counts they are to sign. A trial's has none."""
        is_trial = not self.ledger.may_spill
        return 0 if is_trial else self._store.log.note_asking([d.pseudonym for d in devices])

    def drop(self, rejection: Rejected) -> None:
        """Count a reply that turned out bad after it was parsed."""
        self._dispatcher.channel.drop(rejection)

    # Housekeeping

    def progress(self, activity: str, share: float) -> None:
        """Long computations call this often: it is also their turn to answer devices."""
        self.on_progress(activity, share)
        self._dispatcher.pump()

    def seed(self) -> int:
        return int(self.random.integers(2**32))

    def cached(self, name: str, key: Hashable, make: Callable[[], T]) -> T:
        """Kept until `key` changes, or until any of the coordinator's own rows are removed."""
        if name not in self.cache or self.cache[name][0] != key:
            self.cache[name] = key, make()
        return cast(T, self.cache[name][1])

    def _completed(self, name: str, step: Step) -> Step:
        """With the device's canary, and during a switch with the parts that it has not got."""
        if isinstance(step, Train):
            graphs = self.switch.model.graphs if self.switch else None
            step = replace(step, canary=self._store.members[name].canaries[-1], graphs=graphs)
        if isinstance(step, Train | Tally) and self.switch:
            step = replace(step, encoder=step.encoder or self.model.encoder)
        if isinstance(step, Tally):
            step = replace(step, without=self._supposed.order)
        return step

    def _holders(self) -> int:
        """With those that owe an erasure, or the first one back would be a quorum."""
        return sum(any(m.counts) and not (m.paused or m.revoked) for m in self._staying())

    def _active(self) -> list[Member]:
        return list(filter(_may_work, self._staying()))

    def _staying(self) -> list[Member]:
        return list(filter(self._stays, self._store.members.values()))

    def _stays(self, member: Member) -> bool:
        return member.state == "active" and member.name not in self._supposed.gone


def _may_work(member: Member) -> bool:
    return not (member.revoked or member.owes)
