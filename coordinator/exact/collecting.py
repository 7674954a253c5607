"""Bring the devices' statistics up to date, and solve the model from those that may count."""

import msgspec

from coordinator.comms.dispatch import Patience
from coordinator.exact import plausibility, solving
from coordinator.exact.base import first_draft
from coordinator.learning import aggregation
from coordinator.learning.context import Context
from coordinator.state.ledger import HOUSE, Draft, Filed, to_fixed
from coordinator.state.records import Member
from protocol.errors import Rejected
from protocol.keys import sha256
from protocol.parsing import unpack
from protocol.statistics import Sheet
from protocol.steps import Tallied, Tally

_REPLY = msgspec.msgpack.Decoder(Tallied)


def fresh_draft(context: Context) -> Draft:
    """With a forest that no excluded class has shaped, and no device's statistics."""
    store = context.store
    source, encoder = store.own_source, store.model.encoder
    seed = store.own_rows["seed"].without(store.excluded_classes())
    return first_draft(encoder.schema, seed, context.classes, source, like=encoder.forest)


def is_outgrown(context: Context) -> bool:
    """Whether the coordinator has seed rows that the forest does not know."""
    ledger = context.store.ledger
    counted = ledger.sheets(ledger.draft())[HOUSE].sheet.rows
    return bool((context.seed_rows(ledger.base.encoder).counts(context.classes) > counted).any())


def collect(
    context: Context, draft: Draft, members: list[Member], patience: Patience | None = None
) -> list[Member]:
    """Ask those of `members` that are online. Returns the ones whose statistics are now current."""
    online = [member for member in members if member.name in context.fleet.roster.current]
    filed, most = context.store.ledger.sheets(draft), context.recipe.devices_per_round
    current = []
    for start in range(0, len(online), most):
        context.progress("collecting statistics", start / len(online))
        current += _ask(context, draft, online[start : start + most], filed, patience)
    return current


def solve(context: Context, draft: Draft) -> None:
    """The statistics of data under a request are dropped, whichever request is being served."""
    ledger, excluded = context.store.ledger, context.store.excluded_classes()
    welcome = {HOUSE, *(member.source for member in context.active())}
    parts, draft.lineage = [], set((draft.base or ledger.base).lineage)
    for filed in ledger.sheets(draft).values():
        if filed.source not in welcome:
            draft.sheets[filed.owner] = None
            continue
        statistics = filed.sheet.open()
        own = filed.owner == HOUSE
        parts.append(
            (statistics, solving.FULL_WEIGHT if own else solving.device_weight(statistics))
        )
        draft.lineage.update(aggregation.class_sources(statistics.rows), [filed.source])
    weights = solving.solve(parts, draft.encoder.leaves, excluded)
    draft.post(HOUSE, to_fixed(weights) - draft.total)


def _ask(
    context: Context,
    draft: Draft,
    members: list[Member],
    filed: dict[str, Filed],
    patience: Patience | None,
) -> list[Member]:
    held = {m.name: filed[m.pseudonym].sheet for m in members if m.pseudonym in filed}
    encoder = None if draft.encoder == context.store.model.encoder else draft.encoder
    steps = {
        m.name: Tally(held[m.name].open().digest() if m.name in held else b"", encoder)
        for m in members
    }
    poll = context.fleet.ask(
        steps, lambda data: (unpack(data, _REPLY), sha256(data)), context.seed(), patience
    )
    accepted = []
    for member in (m for m in members if m.name in poll.answers):
        try:
            sheet = _updated(context, draft, held.get(member.name), poll.answers[member.name][0])
        except Rejected as rejection:
            context.fleet.channel.drop(rejection)
            continue
        kept = Filed(member.pseudonym, member.source, sheet)
        draft.sheets[member.pseudonym] = kept if sheet.size else None
        accepted.append(member)
    digests = {member.pseudonym: poll.answers[member.name][1] for member in accepted}
    draft.commitments.append(aggregation.round_commitment(draft.commitments, digests))
    return accepted


def _updated(context: Context, draft: Draft, held: Sheet | None, reply: Tallied) -> Sheet:
    if len(reply.sheet.rows) != context.classes or (reply.is_change and held is None):
        raise Rejected("malformed", "the statistics do not fit what was asked")
    statistics = reply.sheet.open()
    if reply.is_change and held:
        statistics += held.open()
    plausibility.check(statistics, draft.encoder.width, draft.encoder.leaves)
    if statistics.rows[context.store.model.classes.masked].any():
        raise Rejected("implausible", "it counts rows of a forgotten class")
    return statistics.sheet()
