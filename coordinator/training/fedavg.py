"""One round of federated training. The seed rows take part like one more device."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial

import numpy as np

from coordinator.store.ledger import HOUSE, Draft, Moments
from coordinator.training import aggregation
from coordinator.training.environment import Environment, NoQuorum, Participant
from coordinator.training.learning_rates import LocalTraining
from edge_sdk.common.learning import training
from protocol.arrays import Floats
from protocol.model.tensors import Tensor
from protocol.wire.steps import Train

_ATTEMPTS = 3
_RETIRED_BY = 10.0  # so that the class takes no part in the loss either
_MOMENTUM, _DECAY = 0.5, 0.9
_FLOOR = 0.2  # of the typical gradient. Without it, parts that cancel would grow without bound


def train_round(
    env: Environment, draft: Draft, local: LocalTraining, benched: Collection[str] = ()
) -> None:
    for _ in range(_ATTEMPTS):
        if _attempt(env, draft, local, benched):
            return
        env.await_devices()
    raise NoQuorum("too few devices answered; start `rescind-edge run` on those that hold rows")


def _attempt(
    env: Environment, draft: Draft, local: LocalTraining, benched: Collection[str]
) -> bool:
    recipe, excluded, own_source = env.recipe, env.excluded_classes(), env.own_source
    seed_rows, devices = env.seed_rows(draft.encoder), _sample(env, excluded, benched)
    if not devices:
        return False

    counts = {device.name: device.counts(env.classes, excluded) for device in devices}
    fleet_counts = seed_rows.counts(env.classes) + sum(counts.values())
    step = Train(
        Tensor.encode(weights_to_send(draft), recipe.codec),
        local.steps,
        local.learning_rate,
        fleet_counts.tolist(),
        encoder=None if draft.encoder == env.model.encoder else draft.encoder,
        tilt=recipe.tilt,
        gradient=local.gradient,
    )
    parse = aggregation.update_parser(len(draft.total))
    with env.asking(dict.fromkeys(counts, step), parse, env.seed()) as poll:
        own = training.train(env.engine, seed_rows, step, env.random)

    # A request may have arrived during the round, and from then on its data must not count.
    unchanged = {device.source for device in env.active() if not device.is_paused}
    answered = [d for d in devices if d.name in poll.answers and d.source in unchanged]
    overtaken = (env.excluded_classes(), env.own_source) != (excluded, own_source)
    if len(answered) < recipe.quorum * len(devices) or overtaken:
        return False

    updates = {device.pseudonym: poll.answers[device.name] for device in answered}
    held = [seed_rows.counts(env.classes), *(counts[device.name] for device in answered)]
    # Every device that was asked has shaped the class prior, whether or not it answered.
    draft.lineage.update([own_source], aggregation.class_sources(fleet_counts))
    draft.lineage.update(device.source for device in devices)
    digests = {owner: update.digest for owner, update in updates.items()}
    draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))
    draft.drift = draft.drift.plus(rounds=1)
    if local.gradient:
        shares = aggregation.gradient_shares(held, recipe.tilt)
        parts = partial(env.aggregate_gradients, own, list(updates.values()), shares)
        deltas = scaled(draft, parts, local.learning_rate)
    else:
        shares = aggregation.shares(each.sum() for each in held)
        deltas = env.aggregate(own, list(updates.values()), shares)
    env.ledger.book_all(draft, zip([HOUSE, *updates], deltas, strict=True))
    retire_forgotten(env, draft)
    return True


def retire_forgotten(env: Environment, draft: Draft) -> None:
    """Put each forgotten class's logit under the others' mean, for every input.

    No row of the class is left to hold it down, so drifting features could let it win again.
    """
    classes, features = env.model.classes, env.model.graphs.features
    if not classes.masked:
        return
    weights, count = draft.weights, len(classes.names)
    change, head = np.zeros_like(weights), slice(-count * (features + 1), -count)
    rows, biases = weights[head].reshape(count, features), weights[-count:]
    row, bias = rows[classes.live].mean(axis=0), biases[classes.live].mean() - _RETIRED_BY
    change[head].reshape(count, features)[classes.masked] = row - rows[classes.masked]
    change[-count:][classes.masked] = bias - biases[classes.masked]
    draft.book(HOUSE, change)


def _sample(env: Environment, excluded: list[int], benched: Collection[str]) -> list[Participant]:
    classes, present = env.classes, (d for d in env.present() if d.name not in benched)
    able = [d for d in present if d.counts(classes, excluded).any()]
    chosen = env.random.permutation(len(able))[: env.recipe.devices_per_round]
    return [able[index] for index in sorted(chosen)]


def weights_to_send(draft: Draft) -> Floats:
    return draft.weights + draft.moments.lag if draft.moments else draft.weights


def scaled(draft: Draft, parts: Callable[[], Iterable[Floats]], rate: float) -> Iterator[Floats]:
    """What each part of the fleet's gradient adds to the weights: Adam, as the ledger can book it.

    All gradients of a round are scaled alike, so each sender's part of the step is known. Momentum
    would spread that part over later rounds. It is booked at once instead, and devices get weights
    that lag behind, which comes to the same. The parts are never all held at once.
    """
    nothing = np.zeros(len(draft.total), np.float32)
    total, earlier = sum(parts(), nothing), draft.moments or Moments(0, nothing, nothing)
    rounds, square = earlier.rounds + 1, _DECAY * earlier.square + (1 - _DECAY) * total**2
    spread = np.sqrt(square / (1 - _DECAY**rounds))
    scale = rate / (spread + _FLOOR * np.sqrt(np.mean(spread**2)) + 1e-8)
    draft.moments = Moments(rounds, square, _MOMENTUM * (earlier.lag - total * scale))
    return (part * scale for part in parts())
