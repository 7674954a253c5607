"""ARFU-IDS's protocol, from its section 3.10. A trial has none, one or two malicious devices."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks import attacks, measures
from benchmarks.simulator import Simulator, unaudited
from benchmarks.suites.paper.baselines import BASELINES, Lab
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.data.splitting import deal
from coordinator.demo.datasets import Split, among_devices
from coordinator.demo.trigger import Trigger
from coordinator.models import family_of
from coordinator.store.ledger import Draft, to_fixed
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import Request
from coordinator.training import release
from coordinator.unlearning.arfu.method import ARFU, arfu
from coordinator.unlearning.arfu.profiles import CALIBRATED, PAPER
from coordinator.unlearning.method import Method
from coordinator.unlearning.registry import METHODS
from protocol.errors import Unmet
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

HONEST, *ATTACKED = FRACTIONS = "f = 0", "f = 0.1", "f = 0.2"
BEFORE, RETRAIN, OURS, PUBLISHED = "Before", "Retrain", "arfu", "ARFU-IDS as published"
EVERY_DEVICE, IN_TURN, THREE = "every device", "Sequential", "three"
BAD_UNLEARN, DORMANT = ATTACKS = "BadUnlearn", "dormant"
_BAD_SHARE = 0.2  # of the rounds
# Its 128 shadow models only feed a check, and this arm is deployed whatever the checks say.
_AS_PUBLISHED = unaudited(arfu(replace(PAPER, shadows=0)))
Arms = dict[str, Callable[[], Figures]]


class PaperSpace(Workspace):
    @cached_property
    def split(self) -> Split:
        """70% on the devices, 10% with the coordinator, and 20% for testing."""
        flows, random = self.dataset.flows, np.random.default_rng(self.seed)
        parts = deal(flows, lambda: [0.7, 0.1, 0.2], random)
        devices = among_devices(flows[parts == 0], self.devices, self.skew, random)
        return Split(devices, flows[parts == 1], flows[parts == 2])

    @property
    def by_rare_share(self) -> list[str]:
        """The first is the paper's leaver."""
        rare = {name: np.isin(rows.labels, self.dataset.rare) for name, rows in self.rows.items()}
        return sorted(rare, key=lambda name: -rare[name].sum() / max(len(rare[name]), 1))


def workspaces(space: Workspace) -> list[Workspace]:
    model = "paper" if space.compute == "cuda" else "edge"
    recipe = family_of(model).recipe(model)
    if model == "paper":  # so that no step takes ten minutes
        recipe = replace(recipe, warm_start_steps=200, rounds=20, local_steps=20)
    ours = PaperSpace(space.data, space.seed, space.folder, model=model, recipe=recipe)
    return [
        ours.variant(f"{model}-{count}", setting=setting, compute=space.compute)
        for count, setting in enumerate(FRACTIONS)
    ]


def measure(space: Workspace) -> dict[str, Figures]:
    assert isinstance(space, PaperSpace)
    count = FRACTIONS.index(space.setting)
    arms = _Attacked(space, count).arms() if count else _Honest(space).arms()
    return {name: space.figures(name, arm) for name, arm in arms.items()}


class _Trial:
    def __init__(self, space: PaperSpace) -> None:
        self.space = space

    @cached_property
    def trained(self) -> Path:
        return self.space.stage("trained", self.space.joined(), self.train)

    def train(self, fleet: Simulator) -> None:
        train_and_promote(fleet)

    @contextmanager
    def fleet(self, method: Method = ARFU) -> Iterator[Simulator]:
        """Only the default profile may be skipped for another method."""
        space, methods = self.space, METHODS | {"arfu": method}
        first = "auto" if method is ARFU else "arfu"
        with (
            space.scratch(self.trained) as copy,
            closing(Simulator(copy, space.seed, methods=methods, withdrawal_method=first)) as fleet,
        ):
            yield fleet

    def baseline(
        self, name: str, leavers: list[str], rows: Flows | None = None, bad_share: float = 0
    ) -> tuple[Model, float]:
        """Its model, and the seconds that it took."""
        with self.fleet() as fleet:
            model, random = fleet.model, np.random.default_rng(self.space.seed)
            rows = rows or Flows.concatenate([self.held(each) for each in leavers])
            forgotten = OwnRows.of(rows, model.classes.names).examples(model.encoder)
            started = time.process_time()
            weights = BASELINES[name](Lab(fleet, leavers, forgotten, random, bad_share))
            seconds, draft = (
                time.process_time() - started,
                Draft(to_fixed(weights), model.encoder, set()),
            )
            return release.successor(fleet.store, draft, model.classes), seconds

    def held(self, name: str) -> Flows:
        return self.space.rows[name]


class _Honest(_Trial):
    def arms(self) -> Arms:
        one, three = self.space.by_rare_share[:1], self.space.by_rare_share[:3]
        return {
            BEFORE: lambda: self._judged(model_of(self.trained)),
            RETRAIN: partial(self._retrain, one),
            OURS: partial(self._withdraw, one),
            PUBLISHED: partial(self._withdraw, one, _AS_PUBLISHED),
            **{n: partial(self._baseline, n, one) for n in BASELINES if n != "UnlearnGuard"},
            EVERY_DEVICE: self._every_device,
            f"{THREE}, {RETRAIN}": partial(self._retrain, three),
            f"{THREE}, PGA": partial(self._baseline, "PGA", three),
            f"{THREE}, {IN_TURN}": partial(self._withdraw, three, in_turn=True),
            f"{THREE}, {OURS}": partial(self._withdraw, three),
        }

    @cached_property
    def _membership(self) -> Callable[[Model], float]:
        with self.fleet() as fleet:
            return measures.membership_attack(self.space, fleet, self.space.by_rare_share[0])

    def _judged(self, model: Model) -> Figures:
        return measures.quality(self.space, model) | {"membership": self._membership(model)}

    def _baseline(self, name: str, leavers: list[str]) -> Figures:
        model, seconds = self.baseline(name, leavers)
        return self._judged(model) | {"seconds": seconds}

    def _retrain(self, names: list[str]) -> Figures:
        with self.fleet() as fleet:
            cost = measures.cost(fleet, "retrain", partial(fleet.forget, names, method="retrain"))
            model = fleet.model
        return cost | self._judged(model)

    def _withdraw(self, names: list[str], method: Method = ARFU, in_turn: bool = False) -> Figures:
        """The model that is deployed, whichever method has made it."""
        with self.fleet(method) as fleet:

            def withdraw() -> Request:
                for name in names:
                    (fleet.withdraw if in_turn else fleet.ask_to_withdraw)(name)
                fleet.settle()
                return fleet.store.requests[1]

            cost, model = measures.cost(fleet, "arfu", withdraw), fleet.model
            cost["by_method"] = _served(fleet.store.requests.values())
        return cost | self._judged(model)

    def _every_device(self) -> Figures:
        requests = []
        for name in self.space.rows:
            with self.fleet() as fleet:
                requests.append(fleet.withdraw(name, escalate=False))
        return {"by_method": _served(requests)}


class _Attacked(_Trial):
    """The same devices plant an open backdoor and a dormant one. Each arm plays one attack."""

    def __init__(self, space: PaperSpace, count: int) -> None:
        super().__init__(space)
        base, own = model_of(space.joined()), space.split.coordinator
        self._malicious = space.attackers[:count]
        self._triggers = {BAD_UNLEARN: (first := Trigger.choose(own, base, space.seed))}
        self._triggers[DORMANT] = Trigger.choose(own, base, space.seed, first.columns)
        plant = partial(attacks.DormantBackdoor.plant, self._triggers[DORMANT])
        self._dormant = {
            name: plant(space.rows[name], base.classes.names, space.seed)
            for name in self._malicious
        }

    def arms(self) -> Arms:
        found: Arms = {
            BEFORE: lambda: self._success(model_of(self.trained)),
            RETRAIN: self._retrain,
        }
        for attack in ATTACKS:
            found[f"{attack}, {OURS}"] = partial(self._withdraw, attack, ARFU, CALIBRATED.rounds)
            found[f"{attack}, {PUBLISHED}"] = partial(
                self._withdraw, attack, _AS_PUBLISHED, PAPER.rounds
            )
            found |= {
                f"{attack}, {n}": partial(self._baseline, attack, n)
                for n in BASELINES
                if n != "USP"
            }
        return found

    def train(self, fleet: Simulator) -> None:
        for name, dormant in self._dormant.items():
            for rows in (self._poison(name), dormant.poison, dormant.camouflage):
                fleet.add(name, rows)
        super().train(fleet)

    def held(self, name: str) -> Flows:
        return Flows.concatenate([self.space.rows[name], self._poison(name)])

    def _poison(self, name: str) -> Flows:
        return self._triggers[BAD_UNLEARN].poison(self.space.rows[name], self.space.seed)

    def _success(self, model: Model) -> Figures:
        return {
            name: each.success(model, self.space.split.test)
            for name, each in self._triggers.items()
        }

    def _retrain(self) -> Figures:
        """Without those devices. Some triggered flows pass a clean model too."""
        with self.fleet() as fleet:
            fleet.forget(self._malicious, method="retrain")
            return self._success(fleet.model)

    def _baseline(self, attack: str, name: str) -> Figures:
        if attack == BAD_UNLEARN:
            return self._success(self.baseline(name, self._malicious, bad_share=_BAD_SHARE)[0])
        camouflage = Flows.concatenate([each.camouflage for each in self._dormant.values()])
        return self._success(self.baseline(name, self._malicious, camouflage)[0])

    def _withdraw(self, attack: str, method: Method, rounds: int) -> Figures:
        with self.fleet(method) as fleet:
            for name, dormant in self._dormant.items():
                if attack == BAD_UNLEARN:
                    fleet.stop(name)
                    fleet.start(name, attacks.bad_unlearn(_BAD_SHARE, rounds, adaptive=False))
                fleet.ask_to_withdraw(name, dormant.camouflage if attack == DORMANT else None)
            fleet.settle()
            if not all(request.receipt for request in fleet.store.requests.values()):
                raise Unmet("a request failed, and an unchanged model would look like a defence")
            served = _served(fleet.store.requests.values())
            return self._success(fleet.model) | {"by_method": served}


def _served(requests: list[Request]) -> float:
    return 100 * float(np.mean([bool(r.removal and r.removal.method == "arfu") for r in requests]))
