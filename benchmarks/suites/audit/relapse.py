"""A class is forgotten, and the fleet trains on. Does the model name it again behind its mask?"""

from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.simulator import Simulator
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.demo.script import most_common_attack
from coordinator.store.own_rows import OwnRows
from coordinator.training import fedavg
from coordinator.training.metrics import Predictions, predictions_on
from edge_sdk.common.learning.runtime import runtime_for
from protocol.model.manifest import Classes, Model

FORGOTTEN = "forgotten"
# Whether the rounds are of gradients, and whether they retire the class's logit.
FURTHER = {
    "gradient rounds": (True, True),
    "local steps": (False, True),
    "local steps, logit left alone": (False, False),
}
_ROUNDS = 5


def measure(space: Workspace, trained: Path) -> Figures:
    """Accuracy on the class at each point, and what its removal did to the others."""
    name = most_common_attack(space.dataset, space.split.coordinator)
    forgotten = space.stage("class forgotten", trained, partial(Simulator.forget_class, name=name))
    before, after = model_of(trained), model_of(forgotten)
    old, new = (
        predictions_on(model, space.split.test).among(after.classes.live).accuracy()
        for model in (before, after)
    )
    found = {FORGOTTEN: _unmasked_accuracy(space, after, name), "rest_change": new - old}
    for way, (gradients, retires) in FURTHER.items():
        with space.scratch(forgotten) as copy, closing(Simulator(copy, space.seed)) as fleet:
            (request,) = fleet.store.requests.values()
            found["by_feddam"] = 100 * bool(request.removal and request.removal.method == "feddam")
            fleet.change_recipe(gradient_rounds=fleet.store.recipe.gradient_rounds * gradients)
            with nullcontext() if retires else patch.object(fedavg, "retire_forgotten"):
                train_and_promote(fleet, _ROUNDS)
            if fleet.model.version != after.version:
                found[way] = _unmasked_accuracy(space, fleet.model, name)
    return found


def _unmasked_accuracy(space: Workspace, model: Model, name: str) -> float:
    """Behind the mask it is zero by construction."""
    test, names = space.split.test, model.classes.names
    rows = OwnRows.of(test[test.labels == name], names).examples(model.encoder)
    unmasked = Classes(names, model.classes.benign)
    return Predictions.of(runtime_for(model.graphs), model.weights, rows, unmasked).accuracy()
