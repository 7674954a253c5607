"""One request that is held open, so that every arm meets the same devices, batches and rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.feddam.arms import Arm
from benchmarks.workspace import Figures, Workspace
from coordinator.requests.pipeline import job_for
from coordinator.store.own_rows import OwnRows
from coordinator.training.metrics import Predictions
from coordinator.unlearning.feddam.method import choice
from coordinator.unlearning.feddam.sweep import sweep
from edge_sdk.agent.worker import Worker
from edge_sdk.common.learning import aux_head
from edge_sdk.common.learning.aux_head import Frozen, Gradients
from edge_sdk.common.learning.membership import familiarity
from edge_sdk.common.learning.runtime import runtime_for
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Floats
from protocol.model.encoder import Flows
from protocol.model.manifest import Classes, Model
from protocol.wire.steps import Overwrite, Overwritten


@dataclass(frozen=True)
class Judge:
    """Judges an auxiliary head over `model`, on the test rows and on the rows to be forgotten."""

    space: Workspace
    model: Model
    forgotten: Flows
    label: int | None  # if a class is forgotten

    def figures(self, head: Floats | None = None, blend: float = 0, mask: bool = False) -> Figures:
        """Accuracies are without the mask unless asked. Where rows go is always as deployed."""
        members, test = self._rows
        inside, logits = (r.logits if head is None else r.blended(head, blend) for r in self._rows)
        unmasked = Classes(self.model.classes.names, self.model.classes.benign)
        masked = unmasked.masking([] if self.label is None else [self.label])
        answers = Predictions.from_logits(logits, test.examples, masked if mask else unmasked)
        figures = {"retain_accuracy": answers.among(masked.live).accuracy()}
        if self.label is not None:
            deployed = Predictions.from_logits(logits, test.examples, masked).among([self.label])
            figures["forget_accuracy"] = answers.among([self.label]).accuracy()
            figures["called_benign"] = deployed.called_benign()
        ours = np.isin(members.examples.labels, test.examples.labels)
        theirs = np.isin(test.examples.labels, members.examples.labels)
        if ours.any() and not mask:
            labels = np.concatenate([members.examples.labels[ours], test.examples.labels[theirs]])
            found = familiarity(np.concatenate([inside[ours], logits[theirs]]), labels, ours.sum())
            figures |= {
                "forget_loss": found.loss,
                "membership_auc": 100 * found.auc,
                "true_positives": 100 * found.true_positives,
            }
        return figures

    @cached_property
    def _rows(self) -> tuple[Frozen, Frozen]:
        return frozen(self.model, self.forgotten), frozen(self.model, self.space.split.test)


def frozen(model: Model, flows: Flows) -> Frozen:
    rows = OwnRows.of(flows, model.classes.names).examples(model.encoder)
    return Frozen.of(runtime_for(model.graphs), model.weights, rows)


class Scene:
    def __init__(self, fleet: Simulator, judge: Judge, ask: Callable[[Simulator], int]) -> None:
        self.gradients: Gradients = aux_head.plain_gradients
        for name in fleet.devices:
            fleet.stop(name)
            fleet.start(name, partial(_Control, self))
        self._judge, self._env = judge, fleet.service.env
        self._job = job_for(fleet.store, [fleet.store.requests[ask(fleet)]])
        self._env.call_quorum()

    def play(self, arm: Arm) -> Figures:
        """At the strength that validation chooses, or at the strongest if none qualifies."""
        self.gradients = arm.gradients
        self._env.random = np.random.default_rng(self._judge.space.seed)
        outcomes = sweep(self._job, self._env, arm.profile)
        qualified = any(not outcome.shortfall for outcome in outcomes)
        run = (choice(self._job, arm.profile, outcomes) if qualified else outcomes[-1]).run
        figures = self._judge.figures(run.head, arm.profile.blend) | run.conflict()
        for place, outcome in enumerate(outcomes):
            point = self._judge.figures(outcome.run.head, arm.profile.blend)
            figures |= {f"{key}/{place}": value for key, value in point.items()}
        return figures | {"qualified": 100 * qualified, "strength": run.strength}


class _Control(Worker):
    def __init__(self, scene: Scene, store: DeviceStore) -> None:
        super().__init__(store)
        self._scene = scene

    def overwrite(
        self,
        retained: Frozen,
        forgotten: Frozen,
        classes: Classes,
        step: Overwrite,
        random: np.random.Generator,
    ) -> Overwritten:
        return aux_head.overwrite(retained, forgotten, classes, step, random, self._scene.gradients)
