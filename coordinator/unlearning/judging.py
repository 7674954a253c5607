"""Questions that a method puts to the sites, where one site's rows at the coordinator mislead."""

import numpy as np

from coordinator.audit import sites, utility
from coordinator.store.ledger import Draft
from coordinator.training.environment import Environment
from coordinator.training.metrics import Predictions
from coordinator.training.sites import ask_sites, briefly

_UNLIKE = 5.0  # points of accuracy


def stands_for_fleet(env: Environment) -> bool:
    """Whether the coordinator's rows are like the sites'. So they seem, if no site answers."""
    if not env.present():
        return True
    return env.cached("likeness", env.model.version, lambda: unlikeness(env) < _UNLIKE)


def unlikeness(env: Environment) -> float:
    """How much worse the base does at a site, on average, than on as many of the coordinator's
    validation rows of each class. The base knows only the coordinator's, so it shows what they
    lack, and a class without any counts as all lost.
    """
    base = Draft.from_base(env.ledger.base)
    own, expected = env.predictions(base), np.ones(env.classes)
    for label in np.unique(own.labels):
        expected[label] = np.mean(own.predicted[own.labels == label] == label)  # no copies
    gaps, rows = [], []
    for cells in ask_sites(env, env.preview(base), briefly(env)).values():
        _, theirs = Predictions.paired(cells, own.classes)
        gaps.append(
            100 * np.average(expected[theirs.labels], weights=theirs.copies) - theirs.accuracy()
        )
        rows.append(theirs.copies.sum())
    return float(np.average(gaps, weights=np.sqrt(rows))) if gaps else 0.0


def loss_at_sites(env: Environment, draft: Draft) -> float | None:
    """Points of macro-F1 under the model in service, unless no site answers."""
    scores = ask_sites(env, env.preview(draft), briefly(env))
    if not scores:
        return None
    before, after = sites.fleet_figures(scores, env.model.classes)[0]
    return before - after


def wreck_note(env: Environment, base: Draft, trained: Draft) -> str:
    """Empty, unless the base is clearly better. It takes more than one site to overrule that."""
    if not (note := utility.wreck_note(env.predictions(base), env.predictions(trained))):
        return ""
    scores = [ask_sites(env, env.preview(draft), briefly(env)) for draft in (base, trained)]
    if not (both := sorted(scores[0].keys() & scores[1].keys())):
        return note
    old, new = (
        sites.fleet_figures({name: found[name] for name in both}, env.model.classes)
        for found in scores
    )
    is_preferred = all(b[1] > a[1] + utility.MARGIN for a, b in zip(old, new, strict=True))
    return "" if is_preferred else note
