"""`feddam`: devices train a small auxiliary head to overwrite a class; the rest stays frozen."""

import math
from dataclasses import dataclass

import numpy as np

from coordinator.audit import suppression
from coordinator.learning import aggregation
from coordinator.learning.metrics import Answers
from coordinator.removal.case import Candidate, Case, Method
from coordinator.state.ledger import Draft
from coordinator.state.records import Member
from edge_sdk.training import Examples
from protocol.errors import RescindError
from protocol.steps import Overwrite
from protocol.tensors import Tensor

ROUNDS = 5
PARTICIPATION = 0.2
LOCAL_STEPS = 100
LEARNING_RATE = 0.05
BLEND = 0.3
STRENGTHS = (0.3, 1.0, 3.0, 10.0)
_ACCURACY_SLACK = 0.25  # in points
_CLIP = 100.0  # the length of an update to the auxiliary head


@dataclass(frozen=True)
class Outcome:
    strength: float
    draft: Draft
    forget_accuracy: float
    retain_accuracy: float


def _run(case: Case) -> Candidate:
    context, forget = case.context, case.forget_class
    context.call_quorum()
    if forget is None or not any(_holds(member, forget) for member in context.present()):
        raise RescindError("no device that holds the class is online")
    outcomes = [
        _judge(case, strength, _overwrite(case, forget, strength)) for strength in STRENGTHS
    ]
    best = choose(outcomes, suppression.tolerance(case.before.classes))
    settings = {
        "strength": best.strength,
        "rounds": ROUNDS,
        "local_steps": LOCAL_STEPS,
        "blend": BLEND,
    }
    note = "Only the outputs changed. The class still shapes the features until a retraining."
    return Candidate(best.draft, dict(settings), [note])


def choose(outcomes: list[Outcome], tolerance: float) -> Outcome:
    """The strongest of those that retain about the most: later training wears a weak one off."""
    forgetful = [outcome for outcome in outcomes if outcome.forget_accuracy <= tolerance]
    if not forgetful:
        least = min(outcome.forget_accuracy for outcome in outcomes)
        raise RescindError(f"no overwrite strength brought the class's accuracy under {least:.1f}%")
    enough = max(outcome.retain_accuracy for outcome in forgetful) - _ACCURACY_SLACK
    return max((o for o in forgetful if o.retain_accuracy >= enough), key=lambda o: o.strength)


def _overwrite(case: Case, forget: int, strength: float) -> Draft:
    """The auxiliary head is booked straight into the main one, so that it cannot be dropped."""
    context, classes = case.context, case.context.network.classes
    draft, excluded = context.store.ledger.draft(), context.store.excluded_classes()
    others = [index for index in excluded if index != forget]
    head = np.zeros(classes * (case.before.graphs.features + 1), np.float32)
    for done in range(ROUNDS):
        context.progress(
            f"overwrite strength {strength:g}",
            (STRENGTHS.index(strength) + done / ROUNDS) / len(STRENGTHS),
        )
        members = _select(case, forget)
        step = Overwrite(
            Tensor.encode(head, context.recipe.codec), forget, _decoys(case, forget), strength,
            LOCAL_STEPS, LEARNING_RATE, BLEND,
        )  # fmt: skip
        steps = {member.name: step for member in members}
        poll = context.fleet.ask(steps, aggregation.update_parser(len(head)), context.seed())
        unchanged = {member.source for member in context.active()}
        answered = [m for m in members if m.name in poll.answers and m.source in unchanged]
        shares = aggregation.shares(
            aggregation.counts_of(m, classes, others).sum() for m in answered
        )
        for member, share in zip(answered, shares, strict=True):
            delta = share * aggregation.clipped(poll.answers[member.name].delta, _CLIP)
            head += delta
            draft.book(member.pseudonym, np.pad(BLEND * delta, (len(draft.total) - len(head), 0)))
        draft.lineage.update(member.source for member in answered)
        digests = {member.pseudonym: poll.answers[member.name].digest for member in answered}
        draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))
    return draft


def _holds(member: Member, index: int) -> bool:
    return index < len(member.counts) and member.counts[index] > 0


def _select(case: Case, forget: int) -> list[Member]:
    """A random share of the devices, always with one that holds the class."""
    present = case.context.present()
    shuffled = [present[index] for index in case.context.random.permutation(len(present))]
    holder = [member for member in shuffled if _holds(member, forget)][:1]
    if not holder:
        raise RescindError("the devices that hold the class went offline")
    size = min(math.ceil(PARTICIPATION * len(present)), case.context.recipe.devices_per_round)
    return (holder + [member for member in shuffled if member not in holder])[:size]


def _decoys(case: Case, forget: int) -> list[int]:
    """An attack is overwritten only with attacks, or forgetting it would open a blind spot."""
    classes = case.before.classes.masking(case.context.store.excluded_classes())
    return [i for i in classes.live if (i in classes.benign) == (forget in classes.benign)]


def _judge(case: Case, strength: float, draft: Draft) -> Outcome:
    def accuracy(rows: Examples) -> float:
        return Answers.of(case.context.engine, draft.weights, rows, case.before.classes).accuracy()

    forgotten = suppression.forget_rows(case, draft.encoder)
    return Outcome(
        strength, draft, accuracy(forgotten), accuracy(case.context.validation_rows(draft.encoder))
    )


FEDDAM = Method("feddam", "suppressed", {"class": ("forget accuracy", "utility")}, _run)
