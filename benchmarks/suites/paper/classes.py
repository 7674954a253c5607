"""FedDAM's main comparison: fifty devices at Dirichlet 1, and one class at random is forgotten."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache, partial

import numpy as np
from torch import Tensor, nn

from benchmarks.simulator import Simulator
from benchmarks.suites.paper.momenta import ARMS, Arm
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Figures, Workspace, model_of
from coordinator.requests.pipeline import job_for
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import Recipe
from coordinator.training.metrics import Predictions
from coordinator.unlearning.feddam.method import choice
from coordinator.unlearning.feddam.sweep import sweep
from edge_sdk.agent.worker import Worker
from edge_sdk.common.learning import aux_head
from edge_sdk.common.learning.aux_head import Frozen, Gradients
from edge_sdk.common.learning.runtime import runtime_for
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Floats
from protocol.model.manifest import Classes, Model
from protocol.wire.steps import Overwrite, Overwritten

BEFORE, RETRAIN = "Before", "Retrain on retain"
_HEAD = Recipe(400, rounds=25, local_steps=15, learning_rate=1e-2, tilt=0.0, gradient_rounds=15)
_CNN = Recipe(300, rounds=10, local_steps=15, learning_rate=1e-3, tilt=0.0)  # three epochs


class _Restored(nn.Module):
    """The encoder maps the features' range to [-1, 1]. They began at zero, and are sparse."""

    def forward(self, inputs: Tensor) -> Tensor:
        return 16 * nn.functional.normalize(inputs + 1)


def head(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(_Restored(), nn.Linear(shape[0], classes))


def workspaces(space: Workspace) -> list[Workspace]:
    """Images need a GPU. A CPU trains a head on a pretrained network's features of them."""
    if (are_images := len(space.dataset.schema.shape) > 1) != (space.compute == "cuda"):
        return []
    model, recipe = ("cnn", _CNN) if are_images else (f"{__name__}:head", _HEAD)
    return [space.variant("feddam", skew=1.0, devices=50, model=model, recipe=recipe)]


def measure(space: Workspace) -> dict[str, Figures]:
    trained = space.stage("trained", space.joined(), train_and_promote)
    model = model_of(trained)
    label = int(np.random.default_rng(space.seed).integers(len(model.classes.names)))
    forget = partial(Simulator.forget_class, name=model.classes.names[label], method="retrain")

    def accuracies(model: Model, head: Floats | None = None, blend: float = 0) -> Figures:
        """On the test rows, without the mask that hides the class in service."""
        rows = OwnRows.of(space.split.test, model.classes.names).examples(model.encoder)
        test = Frozen.of(runtime_for(model.graphs), model.weights, rows)
        unmasked = Classes(model.classes.names, model.classes.benign)
        logits = test.logits if head is None else test.blended(head, blend)
        answers = Predictions.from_logits(logits, rows, unmasked)
        return {
            "forget_accuracy": answers.among([label]).accuracy(),
            "retain_accuracy": answers.among(unmasked.masking([label]).live).accuracy(),
        }

    with ExitStack() as stack:

        @cache
        def request() -> _Request:
            copy = stack.enter_context(space.scratch(trained))
            return _Request(stack.enter_context(closing(Simulator(copy, space.seed))), label)

        def play(arm: Arm) -> Figures:
            head, qualified = request().play(arm, space.seed)
            return accuracies(model, head, arm.profile.blend) | {"qualified": 100 * qualified}

        arms: dict[str, Callable[[], Figures]] = {
            BEFORE: partial(accuracies, model),
            **{name: partial(play, arm) for name, arm in ARMS.items()},
            RETRAIN: lambda: accuracies(model_of(space.stage("retrained", trained, forget))),
        }
        return {name: space.figures(name, arm) for name, arm in arms.items()}


class _Request:
    """It is held open, so that every arm meets the same devices, batches and rows."""

    def __init__(self, fleet: Simulator, label: int) -> None:
        self.gradients: Gradients = aux_head.plain_gradients
        for name in fleet.devices:
            fleet.stop(name)
            fleet.start(name, partial(_Control, self))
        name, self._env = fleet.model.classes.names[label], fleet.service.env
        number = fleet.intake.forget_class(name, method="auto", strict=False)
        self._job = job_for(fleet.store, [fleet.store.requests[number]])
        self._env.call_quorum()

    def play(self, arm: Arm, seed: int) -> tuple[Floats, bool]:
        """The head at the strength that validation chooses, or the strongest if none qualifies."""
        self.gradients, self._env.random = arm.gradients, np.random.default_rng(seed)
        outcomes = sweep(self._job, self._env, arm.profile)
        qualified = any(not outcome.shortfall for outcome in outcomes)
        chosen = choice(self._job, arm.profile, outcomes) if qualified else outcomes[-1]
        return chosen.run.head, qualified


class _Control(Worker):
    def __init__(self, request: _Request, store: DeviceStore) -> None:
        super().__init__(store)
        self._request = request

    def overwrite(
        self,
        retained: Frozen,
        forgotten: Frozen,
        classes: Classes,
        step: Overwrite,
        random: np.random.Generator,
    ) -> Overwritten:
        return aux_head.overwrite(
            retained, forgotten, classes, step, random, self._request.gradients
        )
