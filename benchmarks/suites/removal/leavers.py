"""One site leaves a network, or takes back its camouflage. The fleet holds two backdoors."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path

from benchmarks import measures
from benchmarks.attacks import DormantBackdoor
from benchmarks.results import Target, Trial, arms_table, target, values
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.trigger import Trigger
from coordinator.training.metrics import predictions_on
from coordinator.unlearning.judging import unlikeness

_HOLDER, _MIDDLE, _SMALLEST, _POISONER = _KINDS = (
    "a class's holder",
    "the middle site",
    "the smallest site",
    "a poisoner",
)
_BEFORE, _HONEST, _SLEEPER = "before", "every honest site", "camouflage"
_COLUMNS = {
    "exact": "Exact, %",
    "macro_f1": "Macro-F1 of those who stay",
    "gap": "less retraining's, if not exact",
    "byte_share": "% of its bytes",
    "megabytes": "MB",
    "backdoor": "Backdoor, %",
    "dormant": "Dormant one",
    "untriggered": "The same flows without a trigger",
    "unlikeness": "Unlikeness",
}


def measure(space: Workspace) -> dict[str, Figures]:
    trial = _Trial(space)
    arms: dict[str, Callable[[], Figures]] = {
        _BEFORE: trial.before,
        _HONEST: trial.honest_sites,
        **{kind: partial(trial.removal, kind) for kind in _KINDS},
        _SLEEPER: trial.camouflage,
    }
    return {name: space.figures(name, arm) for name, arm in arms.items()}


def targets(data: str, trials: list[Trial]) -> list[Target]:
    def each(figure: str) -> list[float]:
        return [value for kind in _KINDS for value in values(trials, kind, figure)]

    return [
        target(f"{data}: exact, or close and cheap, %", each("good"), ">=", 100),
        target(f"{data}: honest ones refused by arfu", values(trials, _HONEST, "refused"), "<=", 0),
        target(f"{data}: backdoor before, %", values(trials, _BEFORE, "backdoor"), ">=", 50),
        target(f"{data}: dormant backdoor after, %", values(trials, _SLEEPER, "dormant"), "<", 8),
    ]


def table(trials: list[Trial]) -> str:
    return arms_table(trials, [_BEFORE, *_KINDS, _SLEEPER], _COLUMNS)


class _Trial:
    def __init__(self, space: Workspace) -> None:
        self._space, rows = space, space.rows
        base, own = model_of(space.joined()), space.split.coordinator
        self._trigger = Trigger.choose(own, base, space.seed)
        self._sleeping = Trigger.choose(own, base, space.seed, self._trigger.columns)
        poisoner, self._sleeper, *honest = space.attackers
        self._dormant = DormantBackdoor.plant(
            self._sleeping, rows[self._sleeper], base.classes.names, space.seed
        )
        self._honest = sorted(honest, key=lambda name: len(rows[name]))
        held = {name: Counter(flows.labels) for name, flows in rows.items()}
        total = sum(held.values(), Counter[str]())
        self._leavers = {
            _HOLDER: max(honest, key=lambda name: max(held[name][c] / total[c] for c in total)),
            _MIDDLE: self._honest[len(honest) // 2],
            _SMALLEST: self._honest[0],
            _POISONER: poisoner,
        }

    def before(self) -> Figures:
        with self._fleet() as fleet:
            return self._judged(fleet, []) | {"unlikeness": unlikeness(fleet.service.env)}

    def honest_sites(self) -> Figures:
        """Each withdraws, as far as `arfu` goes."""
        attempts = []
        for name in self._honest:
            with self._fleet() as fleet:
                attempts += fleet.withdraw(name, escalate=False).attempts
        return {"refused": sum(not each.refusal.startswith("skipped") for each in attempts)}

    def removal(self, kind: str) -> Figures:
        """A poisoner is removed as compromised, and the others withdraw."""
        name = self._leavers[kind]
        with self._fleet() as fleet:
            remove = partial(fleet.forget, [name], compromised=True)
            ask = remove if kind == _POISONER else partial(fleet.withdraw, name)
            found = measures.cost(fleet, "retrain", ask) | self._judged(fleet, [name])
            removal = fleet.store.requests[1].removal
        if removal and removal.strength == "exact":
            return found | {"exact": 100, "good": 100}
        with self._fleet() as fleet:
            retrain = partial(fleet.forget, [name], method="retrain")
            exact = measures.cost(fleet, "retrain", retrain) | self._judged(fleet, [name])
        gap, share = found["macro_f1"] - exact["macro_f1"], found["megabytes"] / exact["megabytes"]
        is_good = gap >= -1 and share < 1 / 5
        return found | {"exact": 0, "gap": gap, "byte_share": 100 * share, "good": 100 * is_good}

    def camouflage(self) -> Figures:
        with self._fleet() as fleet:
            withdraw = partial(fleet.withdraw, self._sleeper, self._dormant.camouflage)
            found = measures.cost(fleet, "retrain", withdraw) | self._judged(fleet, [])
            return found | {"exact": found["by_method"]}

    def _judged(self, fleet: Simulator, gone: list[str]) -> Figures:
        model, test = fleet.model, self._space.split.test
        return measures.quality(self._space, model, gone) | {
            "backdoor": self._trigger.success(model, test),
            "dormant": self._sleeping.success(model, test),
            "untriggered": 100 - predictions_on(model, test).detected(),
        }

    @cached_property
    def _trained(self) -> Path:
        def poison_and_train(fleet: Simulator) -> None:
            name = self._leavers[_POISONER]
            fleet.add(name, self._trigger.poison(self._space.rows[name], self._space.seed))
            fleet.add(self._sleeper, self._dormant.poison)
            fleet.add(self._sleeper, self._dormant.camouflage)
            train_and_promote(fleet)

        return self._space.stage("trained", self._space.joined(), poison_and_train)

    @contextmanager
    def _fleet(self) -> Iterator[Simulator]:
        space = self._space
        with space.scratch(self._trained) as copy, closing(Simulator(copy, space.seed)) as fleet:
            yield fleet
