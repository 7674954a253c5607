"""Carry out the step that a task asks for, on the device's own rows."""

import secrets
import zlib

import msgspec
import numpy as np

from edge_sdk.agent import forest, forget_gradient, scoring
from edge_sdk.common.learning import aux_head, membership, training
from edge_sdk.common.learning.aux_head import Frozen
from edge_sdk.common.learning.runtime import Engine, runtime_for
from edge_sdk.common.learning.training import Examples
from edge_sdk.store import erasing, sample
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Floats, Mask
from protocol.errors import Rejected, RescindError
from protocol.model.encoder import Encoder
from protocol.model.manifest import Classes, Graphs, Model, Unreleased
from protocol.model.tensors import Tensor
from protocol.origins import Clock
from protocol.parsing import unpack
from protocol.receipts.commitment import Commitment, Opening, Turn
from protocol.wire import steps
from protocol.wire.messages import RefusalReason, Task

_STEPS = msgspec.msgpack.Decoder(steps.Step)
_MOST_FROZEN = 4096  # rows on each side of an overwrite; stored rows come in random order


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
        self.judged_parts: dict[str, bytes] = {}  # of a candidate, which need not be sent again
        self._encoded: tuple[Encoder, Examples] | None = None
        self._sides: dict[tuple[object, ...], tuple[Frozen, Frozen]] = {}
        self._withdrawn: dict[str, Examples] = {}
        self._committed: dict[tuple[str, int], Opening] = {}

    def perform(self, task: Task) -> msgspec.Struct:
        try:
            step = unpack(task.step, _STEPS)
        except Rejected as error:
            raise Refuse("unsupported", str(error)) from error
        if isinstance(step, steps.Search):
            return erasing.search(self.store, step.selector, Clock.at(step.selector.asked))
        if task.erased and self.store.erasures.get(task.erased) is None:
            raise Refuse("hindered", "it has yet to carry out an erasure")
        model = self.store.model()
        if model is None or model.version != task.model:
            raise Refuse("other model")
        if (revision := self.store.state.revision) != self._revision:
            self._revision = revision
            self.drop_caches()
        random = np.random.default_rng(task.seed)
        match step:
            case steps.Train():
                sample.pin(self.store)
                return self.train(model, step, task.excluded, random)
            case steps.EvaluateCorrection():
                return scoring.score_correction(self.store, model, task.excluded)
            case steps.EvaluateWithdrawn():
                candidate = self._candidate(model, step)
                return scoring.score_withdrawn(self.store, model, candidate, step.withdrawal)
            case steps.Gauge():
                return scoring.gauge(self.store, self._candidate(model, step), task.excluded)
            case steps.Evaluate():
                return self.evaluate(model, step, task.excluded)
            case steps.Tally():
                return self.tally(model, step, task.excluded)
            case steps.Overwrite():
                retained, forgotten = self._divide(model, step.target, task)
                classes = model.classes.masking(task.excluded)
                return self.overwrite(retained, forgotten, classes, step, random)
            case steps.Appraise():
                return self._appraise(model, self._divide(model, step.target, task)[1], step)
            case steps.Survey():
                return forget_gradient.census(
                    self.engine(model.graphs),
                    model,
                    self._withdrawn_rows(model, step.withdrawal, task),
                )
            case steps.Commit():
                rows = self._withdrawn_rows(model, step.withdrawal, task)
                return self.commit(step, self.forget_gradient(model, rows, step, random))
            case steps.Reveal():
                return self.reveal(step)
            case steps.Infer():
                members = membership.sample(self._withdrawn_rows(model, step.withdrawal, task))
                self.drop_caches()  # the shadow models need the room
                return self._infer(model, members, step)

    def engine(self, graphs: Graphs) -> Engine:
        return runtime_for(graphs, self.store.limits.threads)

    def train(
        self, model: Model, step: steps.Train, excluded: list[int], random: np.random.Generator
    ) -> steps.Update:
        examples = _some(self._examples(step.encoder or model.encoder).without(excluded))
        engine = self.engine(step.graphs or model.graphs)
        delta = training.train(engine, examples, step, random)
        return steps.Update(Tensor.encode(delta, step.weights.codec))

    def tally(self, model: Model, step: steps.Tally, excluded: list[int]) -> steps.Tallied:
        return forest.tally(self.store, model, step, excluded)

    def evaluate(self, model: Model, step: steps.Evaluate, excluded: list[int]) -> steps.Scores:
        return scoring.score(self.store, model, self._candidate(model, step), excluded)

    def overwrite(
        self,
        retained: Frozen,
        forgotten: Frozen,
        classes: Classes,
        step: steps.Overwrite,
        random: np.random.Generator,
    ) -> steps.Overwritten:
        return aux_head.overwrite(retained, forgotten, classes, step, random)

    def forget_gradient(
        self, model: Model, rows: Examples, step: steps.Commit, random: np.random.Generator
    ) -> Floats:
        return forget_gradient.forget_gradient(self.engine(model.graphs), rows, step, random)

    def commit(self, step: steps.Commit, gradient: Floats) -> Commitment:
        turn = Turn(self.store.profile.fleet.id, step.withdrawal, step.round, step.previous)
        # Not int8: its blocks would round the small components away, and Adam magnifies those.
        opening = Opening(secrets.token_bytes(32), Tensor.encode(gradient, "float16"))
        self._committed = {(step.withdrawal, step.round): opening}
        return turn.commit(self.store.identity, step.weights, opening)

    def reveal(self, step: steps.Reveal) -> Opening:
        if (step.withdrawal, step.round) not in self._committed:
            raise Refuse("failed", "nothing was committed for this round")
        return self._committed[step.withdrawal, step.round]

    def _candidate(self, model: Model, step: steps.Evaluate) -> Unreleased:
        parts = [*model.parts.values(), *map(zlib.decompress, step.parts)]
        candidate = Unreleased.assemble(step.candidate, parts)
        self.judged_parts = candidate.parts
        return candidate

    def _divide(self, model: Model, target: steps.Target, task: Task) -> tuple[Frozen, Frozen]:
        """The rows to retain and those to forget, as the installed model sees them."""
        if (key := (target, *task.excluded)) in self._sides:
            return self._sides[key]

        def frozen(rows: Examples, chosen: Mask) -> Frozen:
            some = rows[np.flatnonzero(chosen)[:_MOST_FROZEN]]
            return Frozen.of(self.engine(model.graphs), model.weights, some)

        held, withdrawal = self._examples(model.encoder), target.withdrawal
        usable = ~np.isin(held.labels, task.excluded)
        forget = usable if withdrawal == "" else held.labels == target.label
        if withdrawal:
            withdrawn = self._withdrawn_rows(model, withdrawal, task)
            forgotten = frozen(withdrawn, np.ones(len(withdrawn), bool))
        else:
            forgotten = frozen(held, forget)
        if not (usable.any() or len(forgotten)):
            raise Refuse("no rows")
        self._sides = {key: (frozen(held, usable & ~forget), forgotten)}
        return self._sides[key]

    def _appraise(self, model: Model, members: Frozen, step: steps.Appraise) -> steps.Appraisal:
        others = self._held_out(model, step.target.withdrawal or "")
        others = _some(others[np.isin(others.labels, members.examples.labels)])
        members = members[np.isin(members.examples.labels, others.labels)]
        sides = members, Frozen.of(self.engine(model.graphs), model.weights, others)
        labels = np.concatenate([side.examples.labels for side in sides])

        def under(head: Floats) -> steps.Familiarity:
            logits = np.concatenate([side.blended(head, step.blend) for side in sides])
            return membership.familiarity(logits, labels, len(members))

        head = aux_head.decode_head(step.head, members)
        return steps.Appraisal(under(0 * head), under(head))

    def _held_out(self, model: Model, withdrawal: str) -> Examples:
        return Examples.concatenate(
            [
                self.store.rows.examples(model.encoder, withdrawal=name, held_out=True)
                for name in dict.fromkeys(("", withdrawal))
            ]
        )

    def _infer(self, model: Model, members: Examples, step: steps.Infer) -> steps.Exposure:
        held_out = self._held_out(model, step.withdrawal)
        size, engine = model.graphs.parameters, self.engine(model.graphs)
        shadows = (shadow.decode(size) for shadow in step.shadows)
        attack = membership.Attack(engine, shadows, members, held_out)
        before, error = attack.auc(model.weights)
        return steps.Exposure(before, attack.auc(step.weights.decode(size))[0], error)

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
            self._encoded = encoder, self.store.rows.examples(encoder, compact=True)
        return self._encoded[1]


def is_recount(task: Task) -> bool:
    """To refuse one would cost the fleet all that the device has taught."""
    step = unpack(task.step, _STEPS)
    return isinstance(step, steps.Tally) and step.recount


def _some(examples: Examples) -> Examples:
    if not len(examples):
        raise Refuse("no rows")
    return examples
