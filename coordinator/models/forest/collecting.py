"""Bring the devices' statistics up to date."""

import msgspec

from coordinator.fleet.dispatcher import Patience
from coordinator.models.forest import plausibility
from coordinator.store.ledger import Draft, OwnerStatistics
from coordinator.training import aggregation
from coordinator.training.environment import Environment, Participant
from protocol.crypto.keys import sha256
from protocol.errors import Rejected
from protocol.model.statistics import PackedStatistics, Statistics
from protocol.parsing import unpack
from protocol.wire.steps import Tallied, Tally

_REPLY = msgspec.msgpack.Decoder(Tallied)


def collect(
    env: Environment, draft: Draft, devices: list[Participant], patience: Patience | None = None
) -> list[Participant]:
    """Ask those of `devices` that are online. Returns the ones whose statistics are now current."""
    online, most = (
        [d for d in devices if env.is_online(d.name) and not d.is_paused],
        env.recipe.devices_per_round,
    )
    current = []
    for start in range(0, len(online), most):
        env.progress("collecting statistics", start / len(online))
        current += _ask(env, draft, online[start : start + most], patience)
    return current


def _ask(
    env: Environment, draft: Draft, devices: list[Participant], patience: Patience | None
) -> list[Participant]:
    known = ((d.name, env.ledger.statistics_of(draft, d.pseudonym)) for d in devices)
    held = {name: owned.packed for name, owned in known if owned}
    base = env.ledger.base_under(draft)  # which has a paused device's trees too
    encoder = None if base.encoder == env.model.encoder else base.encoder
    holds_back = bool(base.trees)  # `exact` counts every row
    steps = {
        d.name: Tally(
            held[d.name].unpack().digest() if d.name in held else b"", encoder, holds_back
        )
        for d in devices
    }
    replies = env.ask(
        steps, lambda data: (unpack(data, _REPLY), sha256(data)), env.seed(), patience
    )
    accepted = []
    for device in (device for device in devices if device.name in replies):
        try:
            counted = _updated(env, draft, held.get(device.name), replies[device.name][0])
        except Rejected as rejection:
            env.drop(rejection)
            continue
        owned = OwnerStatistics.of(device.pseudonym, device.source, counted, base.encoder.leaves)
        draft.statistics[device.pseudonym] = owned if len(counted.cells) else None
        accepted.append(device)
    digests = {device.pseudonym: replies[device.name][1] for device in accepted}
    draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))
    return accepted


def _updated(
    env: Environment, draft: Draft, held: PackedStatistics | None, reply: Tallied
) -> Statistics:
    if len(reply.packed.rows) != env.classes or (reply.is_change and held is None):
        raise Rejected("malformed", "the statistics do not fit what was asked")
    statistics = reply.packed.unpack()
    if reply.is_change and held:
        statistics += held.unpack()
    plausibility.check(statistics, draft.encoder.width, draft.encoder.leaves)
    if statistics.rows[env.model.classes.masked].any():
        raise Rejected("implausible", "it counts rows of a forgotten class")
    return statistics
