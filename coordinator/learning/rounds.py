"""One round of federated averaging. The seed rows take part like one more device."""

from collections.abc import Collection

import numpy as np
from msgspec.structs import replace

from coordinator.learning import aggregation
from coordinator.learning.context import Context
from coordinator.learning.schedule import Pace
from coordinator.state.ledger import HOUSE, Draft
from coordinator.state.records import Member
from edge_sdk import training
from protocol.errors import RescindError
from protocol.steps import Train
from protocol.tensors import Tensor

_CLIP = 3.0  # times the length of the house's own update, which no device can influence
_ATTEMPTS = 3


class NoQuorum(RescindError):
    pass


def train_round(context: Context, draft: Draft, pace: Pace, benched: Collection[str] = ()) -> None:
    for _ in range(_ATTEMPTS):
        if _attempt(context, draft, pace, benched):
            return
        context.fleet.await_current([member.name for member in context.active()])
    raise NoQuorum("too few devices answered; start `rescind-edge run` on those that hold rows")


def _attempt(context: Context, draft: Draft, pace: Pace, benched: Collection[str]) -> bool:
    store, recipe, classes = context.store, context.recipe, context.classes
    excluded, own_source = store.excluded_classes(), store.own_source
    seed_rows = context.seed_rows(draft.encoder)
    members = _sample(context, excluded, benched)
    if not members:
        return False
    counts = {m.name: aggregation.counts_of(m, classes, excluded) for m in members}
    fleet_counts = seed_rows.counts(classes) + sum(counts.values())
    weights = Tensor.encode(draft.weights, recipe.codec)
    encoder = None if draft.encoder == store.model.encoder else draft.encoder
    step = Train(weights, pace.steps, pace.rate, fleet_counts.tolist(), None, encoder, recipe.tilt)
    steps = {m.name: replace(step, canary=m.canaries[-1]) for m in members}
    parse = aggregation.update_parser(len(draft.total))
    with context.fleet.asking(steps, parse, context.seed()) as poll:
        own = training.train(context.engine, seed_rows, step, context.random)

    # A request may have arrived during the round, and from then on its data must not count.
    unchanged = {member.source for member in context.active()}
    answered = [m for m in members if m.name in poll.answers and m.source in unchanged]
    overtaken = (store.excluded_classes(), store.own_source) != (excluded, own_source)
    if len(answered) < recipe.quorum * len(members) or overtaken:
        return False

    rows = [seed_rows.copies.sum(), *(counts[member.name].sum() for member in answered)]
    house_share, *shares = aggregation.shares(rows)
    draft.book(HOUSE, house_share * own, [own_source, *aggregation.class_sources(fleet_counts)])
    # Every device that was asked has shaped the class prior, whether or not it answered.
    draft.lineage.update(member.source for member in members)
    digests = {member.pseudonym: poll.answers[member.name].digest for member in answered}
    draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))
    draft.wear = draft.wear.plus(rounds=1)
    bound, spilled = _CLIP * float(np.linalg.norm(own)), False
    with store.database.transaction():
        for member, share in zip(answered, shares, strict=True):
            delta = poll.answers[member.name].delta.decode(len(own))
            draft.book(member.pseudonym, share * aggregation.clipped(delta, bound))
            spilled |= store.ledger.spill(draft)
        if spilled:
            store.ledger.save(draft, draft.job)
    return True


def _sample(context: Context, excluded: list[int], benched: Collection[str]) -> list[Member]:
    classes, most = context.classes, context.recipe.devices_per_round
    present = [member for member in context.present() if member.name not in benched]
    able = [m for m in present if aggregation.counts_of(m, classes, excluded).any()]
    return [able[index] for index in sorted(context.random.permutation(len(able))[:most])]
