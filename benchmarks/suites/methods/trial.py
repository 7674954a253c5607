"""One device leaves one fleet, by every method in turn."""

import time
from collections.abc import Callable
from contextlib import closing
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks import measures
from benchmarks.simulator import Simulator, unaudited
from benchmarks.suites.methods import ascent, repair, scene
from benchmarks.suites.methods.lab import Lab
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.store.ledger import Draft, to_fixed
from coordinator.training import release
from coordinator.training.learning_rates import gradient_schedule
from coordinator.training.metrics import predictions_on
from coordinator.unlearning.registry import METHODS
from coordinator.unlearning.repair import MANY_ROUNDS
from edge_sdk.common.verification import canary_z
from protocol.arrays import Floats
from protocol.errors import RescindError
from protocol.model.manifest import Model

HONEST, POISONED = "honest", "poisoned"
RETRAIN, FLOAT32, SHORT, NOTHING = "retrain", "retrain, float32", "retrain, short", "do nothing"
OURS = "subtract"

# Three settings each. The middle one is the published one, where there is one.
BASELINES: dict[str, tuple[Callable[[Lab, float], Floats], tuple[float, ...]]] = {
    "fine-tune": (repair.fine_tune, (0.3, 1, 3)),
    "PGA": (ascent.pga, (0.001, 0.01, 0.03)),
    "FUSED": (repair.fused, (0.01, 0.05, 0.15)),
    "USP, adapted": (ascent.usp, (0.002, 0.01, 0.05)),
    "FedEraser": (repair.fed_eraser, (0.7, 1, 1.5)),
    "FedSweep, adapted": (repair.fed_sweep, (1e-4, 1e-3, 3e-3)),
    "UnlearnGuard, simplified": (ascent.unlearn_guard, (0.002, 0.01, 0.05)),
    "NoT": (repair.negate, (1, 2.5, 6)),
    "FedOSD": (ascent.fed_osd, (0.1, 0.5, 2)),
    "FedQUIT": (ascent.fed_quit, (1e-4, 1e-3, 3e-3)),
}
_RELEARNING = 3  # rounds
_MOST_ROWS = 4000


def measure(space: Workspace) -> dict[str, Figures]:
    setting = (scene.poisoned if space.setting.endswith(POISONED) else scene.honest)(space)
    retrained = space.stage(
        "retrained",
        setting.trained,
        partial(Simulator.forget, names=[setting.leaver], method="retrain"),
        seed=space.seed + 1000,  # so that the `retrain` arm shows how far chance alone leads
    )
    with (
        space.scratch(setting.trained, "lab") as copy,
        closing(Simulator(copy, space.seed)) as fleet,
    ):
        lab = Lab(fleet, setting.leaver, setting.lengths)
        return _Trial(space, setting, lab, model_of(retrained).weights).arms()


class _Trial:
    def __init__(self, space: Workspace, setting: scene.Scene, lab: Lab, goal: Floats) -> None:
        self._space, self._scene, self._lab, self._goal = space, setting, lab, goal
        self._test = lab.fleet.model.encoder.encode(space.split.test)
        self._membership = cache(lambda: measures.membership_attack(space, lab.fleet, lab.leaver))

    def arms(self) -> dict[str, Figures]:
        short = {"rounds": MANY_ROUNDS, "gradient_rounds": MANY_ROUNDS}
        arms: dict[str, Callable[[], Figures]] = {
            NOTHING: lambda: self._judge(self._lab.weights) | {"megabytes": 0, "seconds": 0},
            RETRAIN: partial(self._ours, "retrain"),
            FLOAT32: partial(self._ours, "retrain", codec="float32"),
            SHORT: partial(self._ours, "retrain", **short),
            OURS: partial(self._ours, OURS),
            **{name: partial(self._tuned, *entry) for name, entry in BASELINES.items()},
        }
        found = {name: self._space.figures(name, arm) for name, arm in arms.items()}
        # A baseline's model would be judged by the sites and shipped to them too.
        shipping = 2 * len(self._space.rows) * len(self._lab.fleet.model.weights) * 2 / 1e6
        for figures in filter(None, map(found.get, BASELINES)):
            figures["megabytes"] += shipping
        return found

    def _ours(self, name: str, **recipe: Any) -> Figures:
        """The method's own model, whether or not its audit would let it be deployed."""
        methods = METHODS | {name: unaudited(METHODS[name])}
        space, leaver = self._space, self._scene.leaver
        with (
            space.scratch(self._scene.trained) as copy,
            closing(Simulator(copy, space.seed, methods=methods)) as fleet,
        ):
            fleet.change_recipe(**recipe)
            ask = partial(
                fleet.forget, [leaver], method=name, compromised=bool(self._scene.trigger)
            )
            cost = measures.cost(fleet, name, ask)
            if not cost["by_method"]:
                return {}
            return cost | self._judge(fleet.model.weights)

    def _tuned(self, run: Callable[[Lab, float], Floats], settings: tuple[float, ...]) -> Figures:
        """The setting that comes closest to retraining on the validation rows and the leaver's."""
        lab, tried = self._lab, []
        for setting in settings:
            lab.random = np.random.default_rng(self._space.seed)
            started, moved = time.process_time(), lab.bytes
            try:
                weights = run(lab, setting)
                to_fixed(weights)
            except RescindError:  # it diverged
                continue
            megabytes, seconds = (lab.bytes - moved) / 1e6, time.process_time() - started
            cost = {"setting": setting, "megabytes": megabytes, "seconds": seconds}
            tried.append((self._distance(weights, lab.validation.inputs), weights, cost))
        if not tried:
            return {}
        _, weights, cost = min(tried, key=lambda each: each[0])
        return cost | self._judge(weights)

    def _distance(self, weights: Floats, unseen: Floats) -> float:
        """Total variation from the retrained model's answers, half of it on the leaver's rows."""
        lab, halves = self._lab, []
        for inputs in (unseen, lab.rows[lab.leaver].inputs):
            sample = inputs[:: -(-len(inputs) // _MOST_ROWS)]
            gaps = np.abs(lab.chances(weights, sample) - lab.chances(self._goal, sample))
            halves.append(50 * gaps.sum(axis=1).mean())
        return float(np.mean(halves))

    def _judge(self, weights: Floats) -> Figures:
        further = gradient_schedule(self._lab.env.recipe, _RELEARNING)
        model, later = self._model(weights), self._model(self._lab.train(weights, further))
        return {
            "distance": self._distance(weights, self._test),
            "membership": self._membership()(model),
            **measures.quality(self._space, model, [self._lab.leaver]),
            **self._traces(model),
            **{f"{name}, relearned": value for name, value in self._traces(later).items()},
        }

    def _traces(self, model: Model) -> Figures:
        canary = self._lab.fleet.store.members[self._scene.leaver].canaries[-1]
        found, test = (
            {"canary": canary_z(model, canary, model.classes.live)},
            self._space.split.test,
        )
        if trigger := self._scene.trigger:
            found["backdoor"] = trigger.success(model, test)
            found["flipped"] = predictions_on(
                model, test[test.labels == self._scene.flipped]
            ).called_benign()
        return found

    def _model(self, weights: Floats) -> Model:
        before = self._lab.fleet.model
        draft = Draft(to_fixed(weights), before.encoder, set())
        return release.successor(self._lab.fleet.store, draft, before.classes)
