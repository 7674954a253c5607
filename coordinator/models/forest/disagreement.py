"""Find owners that give different classes to the same traffic, from their counts alone.

Rows that two owners share are in every pair of trees' common cells, so the pair with the fewest
such rows bounds them. Single trees give a looser bound, which picks the candidates.
"""

import numpy as np

from coordinator.models.family import Disagreement
from coordinator.models.forest import solving
from coordinator.store.ledger import Balance, Draft, Drafting
from protocol.arrays import Ints
from protocol.model.manifest import Classes
from protocol.model.ridge import by_leaf
from protocol.model.statistics import Statistics

_LEAST_ROWS = 20
_LEAST_SHARE = 0.2  # of the smaller side's rows
_MOST_CANDIDATES, _MOST_FOUND = 30, 10


def disagreements(ledger: Drafting, draft: Draft, classes: Classes) -> list[Disagreement]:
    base, owned = ledger.base_under(draft), ledger.statistics(draft)
    width, trees = base.encoder.leaves, _standing(base)
    if len(owned) < 2 or not len(trees):
        return []

    def table(owner: str) -> Ints:
        """By tree, leaf and class."""
        rows = by_leaf(owned[owner].diagonal(width), width, len(classes.names))
        return rows.reshape(base.encoder.width, -1, len(classes.names))[trees]

    def opposed(owner: str, label: int, other_label: int) -> Disagreement:
        """With the owner that comes nearest."""
        own = table(owner)[..., label]
        rivals = [o for o in owned if o != owner and owned[o].packed.rows[other_label]]
        rival = max(rivals, key=lambda o: _common(own, table(o)[..., other_label]))
        one, other = (owned[name].packed.unpack() for name in (owner, rival))
        rows = _common_pairs(one, other, label, other_label, base)
        return Disagreement((owner, rival), (label, other_label), rows)

    def matters(rows: int, *sides: int) -> bool:
        return rows >= max(_LEAST_ROWS, _LEAST_SHARE * min(sides))

    fleet, candidates = sum(map(table, owned)), []
    for owner in owned:
        others, sizes = fleet - (own := table(owner)), owned[owner].packed.rows
        for label in (index for index in classes.live if sizes[index] >= _LEAST_ROWS):
            common = np.minimum(own[..., label, None], others).sum(axis=1).min(axis=0)
            rest = others[0].sum(axis=0)
            candidates += [
                (int(common[other]), owner, label, other)
                for other in classes.live
                if other != label and matters(common[other], sizes[label], rest[other])
            ]
    found = {}
    for _, owner, label, other in sorted(candidates, reverse=True)[:_MOST_CANDIDATES]:
        each = opposed(owner, label, other)
        sides = list(zip(each.owners, each.labels, strict=True))
        if matters(each.rows, *(owned[owner].packed.rows[label] for owner, label in sides)):
            found[frozenset(sides)] = each
    return sorted(found.values(), key=lambda each: -each.rows)[:_MOST_FOUND]


def _standing(base: Balance) -> Ints:
    return np.flatnonzero(solving.head_of(base)[1].reshape(base.encoder.width, -1).any(axis=1))


def _common(one: Ints, other: Ints) -> int:
    return int(np.minimum(one, other).sum(axis=1).min())


def _common_pairs(
    one: Statistics, other: Statistics, label: int, other_label: int, base: Balance
) -> int:
    width, trees = base.encoder.leaves, base.encoder.width
    own = one.only(one.places(width)[0] == label)
    common = np.minimum(own.counts, other.at(own.cells + (other_label - label) * width**2))
    _, first, second = own.places(width)
    pairs = first * trees // width * trees + second * trees // width
    return int(np.bincount(pairs, common)[np.unique(pairs)].min())
