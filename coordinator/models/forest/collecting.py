"""Bring the devices' statistics up to date, and solve the model from those that may count."""

import msgspec

from coordinator.fleet.dispatcher import Patience
from coordinator.models.forest import plausibility, ridge
from coordinator.models.forest.growing import first_draft
from coordinator.store.ledger import HOUSE, Draft, OwnerStatistics, to_fixed
from coordinator.training import aggregation
from coordinator.training.environment import Environment, Participant
from protocol.crypto.keys import sha256
from protocol.errors import Rejected
from protocol.model.statistics import PackedStatistics
from protocol.parsing import unpack
from protocol.wire.steps import Tallied, Tally

_REPLY = msgspec.msgpack.Decoder(Tallied)


def fresh_draft(env: Environment) -> Draft:
    """With a forest that no excluded class has shaped, and no device's statistics."""
    source, encoder = env.own_source, env.model.encoder
    return first_draft(
        encoder.schema, env.raw_seed_rows(), env.classes, source, like=encoder.forest
    )


def is_outgrown(env: Environment) -> bool:
    """Whether the coordinator has seed rows that the forest does not know."""
    counted = env.ledger.statistics(env.ledger.draft())[HOUSE].packed.rows
    return bool((env.seed_rows(env.ledger.base.encoder).counts(env.classes) > counted).any())


def collect(
    env: Environment, draft: Draft, devices: list[Participant], patience: Patience | None = None
) -> list[Participant]:
    """Ask those of `devices` that are online. Returns the ones whose statistics are now current."""
    online = [device for device in devices if env.is_online(device.name)]
    known, most = env.ledger.statistics(draft), env.recipe.devices_per_round
    current = []
    for start in range(0, len(online), most):
        env.progress("collecting statistics", start / len(online))
        current += _ask(env, draft, online[start : start + most], known, patience)
    return current


def solve(env: Environment, draft: Draft) -> None:
    """The statistics of data under a request are dropped, whichever request is being served."""
    welcome, excluded = {HOUSE, *(device.source for device in env.active())}, env.excluded_classes()
    parts, draft.lineage = [], set((draft.base or env.ledger.base).lineage)
    for owned in env.ledger.statistics(draft).values():
        if owned.source not in welcome:
            draft.statistics[owned.owner] = None
            continue
        statistics, own = owned.packed.unpack(), owned.owner == HOUSE
        parts.append((statistics, ridge.FULL_WEIGHT if own else ridge.device_weight(statistics)))
        draft.lineage.update(aggregation.class_sources(statistics.rows), [owned.source])
    weights = ridge.solve(parts, draft.encoder.leaves, excluded)
    draft.post(HOUSE, to_fixed(weights) - draft.total)


def _ask(
    env: Environment,
    draft: Draft,
    devices: list[Participant],
    known: dict[str, OwnerStatistics],
    patience: Patience | None,
) -> list[Participant]:
    held = {d.name: known[d.pseudonym].packed for d in devices if d.pseudonym in known}
    encoder = None if draft.encoder == env.model.encoder else draft.encoder
    steps = {
        d.name: Tally(held[d.name].unpack().digest() if d.name in held else b"", encoder)
        for d in devices
    }
    replies = env.ask(
        steps, lambda data: (unpack(data, _REPLY), sha256(data)), env.seed(), patience
    )
    accepted = []
    for device in (device for device in devices if device.name in replies):
        try:
            packed = _updated(env, draft, held.get(device.name), replies[device.name][0])
        except Rejected as rejection:
            env.drop(rejection)
            continue
        owned = OwnerStatistics(device.pseudonym, device.source, packed)
        draft.statistics[device.pseudonym] = owned if packed.size else None
        accepted.append(device)
    digests = {device.pseudonym: replies[device.name][1] for device in accepted}
    draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))
    return accepted


def _updated(
    env: Environment, draft: Draft, held: PackedStatistics | None, reply: Tallied
) -> PackedStatistics:
    if len(reply.packed.rows) != env.classes or (reply.is_change and held is None):
        raise Rejected("malformed", "the statistics do not fit what was asked")
    statistics = reply.packed.unpack()
    if reply.is_change and held:
        statistics += held.unpack()
    plausibility.check(statistics, draft.encoder.width, draft.encoder.leaves)
    if statistics.rows[env.model.classes.masked].any():
        raise Rejected("implausible", "it counts rows of a forgotten class")
    return statistics.pack()
