"""Who taught a forest its wrong answers?

An answer is a weighted vote of the training rows, so one solve splits its lead among the owners.
An honest site with much similar traffic has a large share too. But its mistakes lie on a border:
the model is unsure there, and it or another site holds such flows under the right class as well.
"""

import numpy as np

from coordinator.models.family import Attribution, Mistakes
from coordinator.models.forest import solving
from coordinator.store.ledger import Drafting
from protocol.arrays import Ints

_MOST_SUSPECTS = 3
_ACCOMPLICE = 0.25  # of the first one's lead
_SURE = 0.95  # a lead, where 1 is that of flows which all rows agree on
# To hold flows under a class is to have rows of it in so many of the pairs of leaves that decided
# them: for a suspect under the wrong class and under the right one, and for others under the right.
_HOLDS, _ALSO_HOLDS, _OTHERS_HOLD = 0.8, 0.5, 0.6
_DROWNS = 25  # times the rows that say otherwise, which no honest border came near
_MOST_EXAMINED = 100  # flows


def attribute(ledger: Drafting, mistakes: Mistakes, paused: set[str]) -> Attribution:
    draft, classes = ledger.draft(), mistakes.model.classes
    base, width = ledger.base, draft.encoder.leaves
    totals = solving.less(ledger, draft, ledger.totals(draft, len(classes.names)), paused)
    head, used = solving.head_of(base)
    if (system := head.system(totals, used, classes)) is None:
        return Attribution({}, is_taught=False, suspects=[])
    leaves = base.encoder.encode(mistakes.flows).astype(np.int64)
    pull = np.zeros((width, len(classes.names)))
    np.add.at(pull, leaves, mistakes.directions()[:, None] / len(leaves))
    votes = (
        system.solve(pull, solving.by_cholesky) * system.tilts / system.unit
    ).T.ravel()  # by class, then leaf
    owners = {o: owned for o, owned in ledger.statistics(draft).items() if o not in paused}
    leads = {
        owner: owned.weight * float(rows.counts @ votes[rows.cells // width])
        for owner, owned in owners.items()
        for rows in [owned.diagonal(width)]
    }
    ranked = sorted(leads, key=leads.__getitem__, reverse=True)[:_MOST_SUSPECTS]
    top = {
        o: owners[o].weighted() for o in ranked if leads[o] > _ACCOMPLICE * abs(leads[ranked[0]])
    }
    given, right, stakes = _pairs(mistakes, leaves[:_MOST_EXAMINED])

    def held(rows: Ints) -> float:
        return float(((rows > 0) * stakes).sum(axis=1).mean())

    one_sided = [
        owner
        for owner, rows in top.items()
        if held(rows.at(given)) >= _HOLDS and held(rows.at(right)) <= _ALSO_HOLDS
    ]
    elsewhere = totals.at(right) - sum(rows.at(right) for rows in top.values())
    is_common = len(top) > 1 and 2 * len(top) >= len(leads)  # so that few are left to contradict
    drowns = sum(rows.at(given).sum() for rows in top.values()) > _DROWNS * totals.at(right).sum()
    is_unsure = sum(leads.values()) < _SURE and not drowns
    is_border = is_unsure and (is_common or held(elsewhere) > _OTHERS_HOLD)
    is_unanimous = len(one_sided) == len(leads) > 1
    is_suspicious = one_sided[:1] == ranked[:1] and not (is_border or is_unanimous)
    opposed = sorted(leads.keys() - top.keys(), key=leads.__getitem__)[:_MOST_SUSPECTS]
    holding = {owner: held(owners[owner].packed.unpack().at(right)) for owner in opposed}
    rival = max(holding, key=holding.__getitem__, default="")
    first = next((o for o, rows in top.items() if held(rows.at(given)) >= _HOLDS), "")
    return Attribution(
        leads,
        held(totals.at(given)) >= _HOLDS,
        one_sided if is_suspicious else [],
        (first, rival) if first and holding.get(rival, 0) > _ALSO_HOLDS else None,
    )


def _pairs(mistakes: Mistakes, leaves: Ints) -> tuple[Ints, Ints, np.ndarray]:
    """By flow, its cells under the given class and under the right one, and their shares.

    Unrelated flows are hashed to the same leaf, but seldom to the same two.
    """
    width, (first, second) = mistakes.model.encoder.leaves, np.triu_indices(leaves.shape[1], 1)
    given, right = (labels[: len(leaves), None] for labels in (mistakes.given, mistakes.right))
    weights = mistakes.model.weights.reshape(width, -1)
    leads = (weights[leaves, given] - weights[leaves, right]).clip(0)
    stakes, cells = leads[:, first] * leads[:, second], leaves[:, first] * width + leaves[:, second]
    shares = stakes / stakes.sum(axis=1, keepdims=True).clip(1e-12)
    return given * width**2 + cells, right * width**2 + cells, shares
