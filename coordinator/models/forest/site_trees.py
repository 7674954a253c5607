"""The trees of `forest`: who grows them, and when they are grown again.

The coordinator's seed rows, if it has any, are one more site.
"""

from collections import Counter
from collections.abc import Iterable

import msgspec
import numpy as np

from coordinator.data.splitting import plain_digests
from coordinator.fleet.dispatcher import Patience
from coordinator.models.forest import collecting, solving
from coordinator.store.ledger import HOUSE, Balance, Draft, OwnedTree
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import class_source
from coordinator.training.environment import Environment, Participant
from coordinator.wording import abridged
from edge_sdk.common.learning import trees
from protocol.crypto.keys import framed, sha256
from protocol.errors import Rejected
from protocol.model.encoder import Schema
from protocol.model.manifest import Classes
from protocol.model.trees import TREES, Tree, encoder_of
from protocol.parsing import unpack
from protocol.wire.steps import Grow, Grown

_MOST_LEFT_OUT = 0.05  # of the devices in the model, for the sake of new trees
_PASSES = 3  # in which the places of devices that grew nothing go to others
_REPLY = msgspec.msgpack.Decoder(Grown)


def base_of(schema: Schema, forest: list[OwnedTree | None], classes: int) -> Balance:
    encoder = encoder_of(schema, [owned.tree if owned else None for owned in forest])
    lineage = (source for owned in forest if owned for source in owned.sources)
    base = Balance.of(np.zeros(encoder.leaves * classes, np.float32), encoder, lineage)
    return msgspec.structs.replace(base, trees=forest)


def standing(base: Balance) -> int:
    return sum(owned is not None for owned in base.trees)


def first_draft(schema: Schema, seed: OwnRows, classes: Classes, source: str) -> Draft:
    """Without seed rows it has no tree, and calls all flows benign."""
    forest = [*_own_trees(schema, seed, TREES, source), *[None] * TREES][:TREES]
    draft = Draft.from_base(base := base_of(schema, forest, len(classes.names)))
    own = solving.own_statistics(seed, draft.encoder, len(classes.names), source)
    if seed.labels:
        draft.statistics[HOUSE] = own
    solving.solve_from(own.weighted(), draft, base, classes)
    return draft


def count_own_rows(env: Environment, draft: Draft) -> None:
    source, rows = env.own_source, env.raw_seed_rows()  # in this order, as they may change
    own = solving.own_statistics(rows, env.ledger.base_under(draft).encoder, env.classes, source)
    draft.statistics[HOUSE] = own if rows.labels else None


def regrown(env: Environment, current: Draft, patience: Patience | None = None) -> Draft | None:
    """A solved draft with new trees, or None if the present ones stay.

    A device that is away cannot count for new trees, so they would cost the fleet what it taught.
    """
    base = env.ledger.base_under(current)
    counted = set(env.ledger.statistics(current) if standing(base) else ())
    at_stake = {device.name for device in env.active() if device.pseudonym in counted}
    if paused := [d.name for d in env.active() if d.is_paused and d.name in at_stake]:
        current.notes.append(f"No new trees are grown while {abridged(paused)} is paused.")
        return None

    def costs_too_much(present: Iterable[Participant]) -> bool:
        away = sorted(at_stake - {device.name for device in present})
        if too_many := len(away) > _MOST_LEFT_OUT * len(at_stake):
            current.notes.append(
                f"No new trees were grown, since {abridged(away)} could not count for them; "
                "`rescind train --from-scratch` goes on without those."
            )
        return too_many

    if costs_too_much(device for device in env.active() if env.is_online(device.name)):
        return None
    forest = _grow(env, patience)
    if not any(forest) or forest == base.trees:
        return None
    draft = Draft.from_base(base_of(env.schema, forest, env.classes))
    count_own_rows(env, draft)
    if costs_too_much(collecting.collect(env, draft, env.active(), patience)):
        return None
    solving.solve(env, draft)
    return draft


def _grow(env: Environment, patience: Patience | None) -> list[OwnedTree | None]:
    """The sites take turns in an order that no row has a say in, or removal would not be exact."""
    schema, excluded, source = env.schema, env.excluded_classes(), env.own_source
    own_rows = env.raw_seed_rows()
    able = (d for d in env.present() if d.counts(env.classes, excluded).any())
    devices = {device.pseudonym: device for device in able}
    sites = sorted([*devices, *[HOUSE] * bool(own_rows.labels)], key=_lot)
    grown: dict[str, list[OwnedTree]] = {}
    for _ in range(_PASSES):
        due = {s: n for s, n in Counter(_turns(sites)).items() if len(grown.get(s, [])) < n}
        if HOUSE in due:
            grown[HOUSE] = _own_trees(schema, own_rows, due[HOUSE], source)
        grown |= _ask(
            env, [(devices[site], n) for site, n in due.items() if site != HOUSE], patience
        )
        sites = [site for site in sites if len(grown.get(site, [])) >= due.get(site, 0)]
    forest = [grown[site].pop(0) if grown.get(site) else None for site in _turns(sites)]
    return forest or [None] * TREES


def _turns(sites: list[str]) -> list[str]:
    return [sites[place % len(sites)] for place in range(TREES)] if sites else []


def _lot(site: str) -> int:
    """A pseudonym is random, so this is too, and it is the same in every run."""
    return int.from_bytes(sha256(framed("rescind/lot", site))[:4], "big")


def _ask(
    env: Environment, due: list[tuple[Participant, int]], patience: Patience | None
) -> dict[str, list[OwnedTree]]:
    schema, classes = env.schema, env.classes

    def parse(data: bytes) -> Grown:
        reply = unpack(data, _REPLY)
        if max(reply.classes, default=0) >= classes:
            raise Rejected("malformed", "a tree has seen a class that the fleet lacks")
        for tree in reply.trees:
            tree.check(schema)
        return reply

    if due:
        env.progress("growing trees", 0)
    steps = {device.name: Grow(count, _lot(device.pseudonym)) for device, count in due}
    replies = env.ask(steps, parse, env.seed(), patience)
    return {
        device.pseudonym: _owned(reply.trees, device.source, reply.classes)
        for device, _ in due
        if (reply := replies.get(device.name))
    }


def _own_trees(schema: Schema, rows: OwnRows, count: int, source: str) -> list[OwnedTree]:
    if not (held := sorted(set(rows.labels))):
        return []
    order = np.argsort(plain_digests(flows := rows.flows), kind="stable")
    labels, most = np.array(rows.labels)[order], trees.MOST_ROWS // len(held)
    by_class = [flows[order[labels == label][:most]] for label in held]
    return _owned(trees.grow(schema, by_class, count, _lot(HOUSE)), source, held)


def _owned(grown: list[Tree], source: str, classes: list[int]) -> list[OwnedTree]:
    return [OwnedTree(tree, frozenset([source, *map(class_source, classes)])) for tree in grown]
