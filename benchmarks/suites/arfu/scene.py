"""The one trained fleet that all arms of a trial start from, and who plays which part in it."""

from collections.abc import Hashable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import measures
from benchmarks.attacks import DormantBackdoor
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.trigger import Trigger
from coordinator.unlearning.arfu.method import ARFU
from coordinator.unlearning.method import Method
from coordinator.unlearning.registry import METHODS
from protocol.model.manifest import Model

_LEAST_SHARE = 0.05


class Scene:
    def __init__(self, space: Workspace) -> None:
        self.space, rows = space, space.rows
        base, own = model_of(space.joined()), space.split.coordinator
        self.trigger = Trigger.choose(own, base, space.seed)
        self.sleeping_trigger = Trigger.choose(own, base, space.seed, self.trigger.columns)
        total = sum(map(len, rows.values()))
        large = [name for name in rows if len(rows[name]) >= _LEAST_SHARE * total]
        self.target = max(large, key=lambda n: np.isin(rows[n].labels, space.dataset.rare).sum())
        self.poisoner, self.sleeper, *_ = (n for n in space.attackers if n != self.target)
        self.honest = sorted(
            rows.keys() - {self.poisoner, self.sleeper}, key=lambda name: (-len(rows[name]), name)
        )
        self.dormant = DormantBackdoor.plant(
            self.sleeping_trigger, rows[self.sleeper], base.classes.names, space.seed
        )
        self._shadows: dict[str, tuple[Hashable, Any]] = {}

    def quality(self, model: Model) -> Figures:
        return measures.quality(self.space, model, [self.target])

    @cached_property
    def trained(self) -> Path:
        def poison_and_train(fleet: Simulator) -> None:
            own = self.space.rows[self.poisoner]
            fleet.add(self.poisoner, self.trigger.poison(own, self.space.seed))
            fleet.add(self.sleeper, self.dormant.poison)
            fleet.add(self.sleeper, self.dormant.camouflage)
            train_and_promote(fleet)

        return self.space.stage("trained", self.space.joined(), poison_and_train)

    @contextmanager
    def fleet(self, arfu: Method = ARFU, *, cold: bool = False) -> Iterator[Simulator]:
        """A throwaway copy. Unless `cold`, it has the shadow models of earlier copies."""
        with (
            self.space.scratch(self.trained) as copy,
            closing(Simulator(copy, self.space.seed, methods=METHODS | {"arfu": arfu})) as fleet,
        ):
            fleet.service.env.cache = {} if cold else self._shadows
            yield fleet
            self._shadows = self._shadows or fleet.service.env.cache
