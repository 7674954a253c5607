"""Carry out the step that a task asks for, on the device's own rows."""

import secrets

import msgspec
import numpy as np

from edge_sdk import aux_head, forgetting, membership, training
from edge_sdk.runtime import runtime_for
from edge_sdk.store import DeviceStore
from edge_sdk.training import Examples
from protocol.arrays import Floats
from protocol.commitment import Commitment, Opening, Turn
from protocol.encoder import Encoder
from protocol.errors import Rejected, RescindError
from protocol.messages import RefusalReason, Task
from protocol.model import Model
from protocol.parsing import unpack
from protocol.steps import Commit, Exposure, Infer, Overwrite, Reveal, Step, Survey, Train, Update
from protocol.tensors import Tensor

_STEPS = msgspec.msgpack.Decoder(Step)


class Refuse(RescindError):
    def __init__(self, reason: RefusalReason, detail: str = "") -> None:
        super().__init__(detail)
        self.reason = reason


class Worker:
    def __init__(self, store: DeviceStore) -> None:
        self.store = store
        self._revision = -1
        self.drop_caches()

    def drop_caches(self) -> None:
        self._encoded: tuple[Encoder, Examples] | None = None
        self._frozen: aux_head.Frozen | None = None
        self._withdrawn: dict[str, Examples] = {}
        self._committed: dict[tuple[str, int], Opening] = {}

    def perform(self, task: Task) -> msgspec.Struct:
        try:
            step = unpack(task.step, _STEPS)
        except Rejected as error:
            raise Refuse("unsupported", str(error)) from error
        model = self.store.model()
        if model is None or model.version != task.model:
            raise Refuse("other model")
        if (revision := self.store.state.revision) != self._revision:
            self._revision = revision
            self.drop_caches()
        random = np.random.default_rng(task.seed)
        match step:
            case Train():
                return self.train(model, step, task.excluded, random)
            case Overwrite():
                return self.overwrite(model, step, task.excluded, random)
            case Survey():
                return forgetting.census(model, self._withdrawn_rows(model, step.withdrawal, task))
            case Commit():
                rows = self._withdrawn_rows(model, step.withdrawal, task)
                return self.commit(step, self.forget_gradient(model, rows, step, random))
            case Reveal():
                return self.reveal(step)
            case Infer():
                members = self._withdrawn_rows(model, step.withdrawal, task)
                return self._infer(model, members, step)

    def train(
        self, model: Model, step: Train, excluded: list[int], random: np.random.Generator
    ) -> Update:
        examples = _some(self._examples(step.encoder or model.encoder).without(excluded))
        delta = training.train(runtime_for(model.graphs), examples, step, random)
        return Update(Tensor.encode(delta, step.weights.codec))

    def overwrite(
        self, model: Model, step: Overwrite, excluded: list[int], random: np.random.Generator
    ) -> Update:
        if self._frozen is None:
            examples = _some(self._examples(model.encoder))
            logits, features = runtime_for(model.graphs).predict(model.weights, examples.inputs)
            self._frozen = aux_head.Frozen(
                Examples(features, examples.labels, examples.copies), logits
            )
        labels = self._frozen.examples.labels
        usable = (labels == step.forget_class) | ~np.isin(labels, excluded)
        frozen = aux_head.Frozen(_some(self._frozen.examples[usable]), self._frozen.logits[usable])
        delta = aux_head.overwrite(frozen, labels[usable] == step.forget_class, step, random)
        return Update(Tensor.encode(delta, step.head.codec))

    def forget_gradient(
        self, model: Model, rows: Examples, step: Commit, random: np.random.Generator
    ) -> Floats:
        return forgetting.forget_gradient(runtime_for(model.graphs), rows, step, random)

    def commit(self, step: Commit, gradient: Floats) -> Commitment:
        turn = Turn(self.store.profile.fleet.id, step.withdrawal, step.round, step.previous)
        # Not int8: its blocks would round the small components away, and Adam magnifies those.
        opening = Opening(secrets.token_bytes(32), Tensor.encode(gradient, "float16"))
        self._committed = {(step.withdrawal, step.round): opening}
        return turn.commit(self.store.identity, step.weights, opening)

    def reveal(self, step: Reveal) -> Opening:
        if (step.withdrawal, step.round) not in self._committed:
            raise Refuse("failed", "nothing was committed for this round")
        return self._committed[step.withdrawal, step.round]

    def _infer(self, model: Model, members: Examples, step: Infer) -> Exposure:
        held_out = Examples.concatenate(
            [
                self.store.rows.examples(model.encoder, withdrawal=name, held_out=True)
                for name in ("", step.withdrawal)
            ]
        )
        size, engine = model.graphs.parameters, runtime_for(model.graphs)
        shadows = [shadow.decode(size) for shadow in step.shadows]
        attack = membership.Attack(engine, shadows, members, held_out)
        before, error = attack.auc(model.weights)
        return Exposure(before, attack.auc(step.weights.decode(size))[0], error)

    def _withdrawn_rows(self, model: Model, withdrawal: str, task: Task) -> Examples:
        """Only rows that this device itself has withdrawn: no task can name others."""
        if self.store.withdrawals.get(withdrawal) is None:
            raise Refuse("no rows", "there is no such withdrawal")
        if withdrawal not in self._withdrawn:
            self._withdrawn = {
                withdrawal: self.store.rows.examples(model.encoder, withdrawal=withdrawal)
            }
        return _some(self._withdrawn[withdrawal].without(task.excluded))

    def _examples(self, encoder: Encoder) -> Examples:
        if self._encoded is None or self._encoded[0] != encoder:
            self._encoded = encoder, self.store.rows.examples(encoder)
        return self._encoded[1]


def _some(examples: Examples) -> Examples:
    if not len(examples):
        raise Refuse("no rows")
    return examples
