"""Take classes out of a forest's statistics, and any grown tree that removed data has shaped."""

import numpy as np
from msgspec.structs import replace

from coordinator.models.forest.collecting import COUNTED_ROW
from coordinator.store import site_trees
from coordinator.store.ledger import Balance, Draft, OwnerStatistics
from coordinator.store.records import class_source
from coordinator.training.environment import Environment
from protocol.arrays import Mask
from protocol.model.encoder import Encoder, Forest
from protocol.model.statistics import Statistics


def standing(base: Balance, sources: set[str]) -> Mask:
    """For each tree, whether it owes nothing to these sources. A fixed tree never does."""
    if base.trees:
        return np.array([bool(owned and owned.sources.isdisjoint(sources)) for owned in base.trees])
    forest = _forest(base)
    grown = [base.lineage.isdisjoint(sources)] * forest.trees
    return np.array([True] * len(forest.partitions) + grown)


def pruned(env: Environment, sources: set[str]) -> Draft:
    """Unsolved. At least one tree must be left standing."""
    base, stored = env.ledger.base, env.ledger.draft()
    classes = np.array([class_source(index) in sources for index in range(env.classes)])
    if base.lineage.isdisjoint(sources):
        draft, trees = stored, np.ones(base.encoder.width, bool)
    else:
        draft = Draft.from_base(_with_only(base, trees := standing(base, sources), env.classes))
    owners = env.ledger.statistics(stored) if draft.base or classes.any() else {}
    for done, owned in enumerate(owners.values()):
        if draft.base or np.any(owned.packed.rows * classes) or owned.signed:
            env.progress("rewriting the statistics", done / len(owners))
            draft.statistics[owned.owner] = _without(owned, trees, classes, _forest(base).leaves)
    return draft


def _with_only(base: Balance, trees: Mask, classes: int) -> Balance:
    schema = base.encoder.schema
    if not base.trees:  # the coordinator's trees all go together
        fixed = replace(_forest(base), trees=0, splits=b"")
        return Balance.of_forest(Encoder(schema, [], [], forest=fixed), classes, [])
    kept = [owned for owned, stays in zip(base.trees, trees, strict=True) if owned and stays]
    encoder = site_trees.encoder_of(schema, [owned.tree for owned in kept])
    lineage = (source for owned in kept for source in owned.sources)
    return replace(Balance.of_forest(encoder, classes, lineage), trees=kept)


def _without(
    owned: OwnerStatistics, trees: Mask, classes: Mask, leaves: int
) -> OwnerStatistics | None:
    """As the owner would count them under the `trees` that stay, and without the `classes`."""
    old, stays = owned.packed.unpack(), np.repeat(trees, leaves)
    (labels, first, second), number = old.places(len(stays)), np.cumsum(stays) - 1
    kept, width = stays[first] & stays[second] & ~classes[labels], int(stays.sum())
    cells = (labels * width + number[first]) * width + number[second]
    left, listed = Statistics(old.rows * ~classes, cells[kept], old.counts[kept]), owned.own_rows
    if listed:
        rows = np.frombuffer(listed, COUNTED_ROW)
        listed = rows[~classes[rows["label"]]].tobytes()
    if signed := owned.signed:  # without its salt, a part's commitment says nothing
        salts = [
            (b"", b"") if is_gone else (fixed, grown if trees.all() else b"")
            for (fixed, grown), is_gone in zip(signed.salts, classes, strict=False)
        ]
        signed = replace(signed, salts=salts)
    return OwnerStatistics.of(
        owned.owner, owned.source, left, width, tally=owned.tally, own_rows=listed, signed=signed
    )


def _forest(base: Balance) -> Forest:
    if base.encoder.forest is None:
        raise ValueError("the model is no forest")
    return base.encoder.forest
