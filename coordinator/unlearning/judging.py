"""Questions that a method puts to the sites, where one site's rows at the coordinator mislead."""

from coordinator.audit import sites, utility
from coordinator.store.ledger import Draft
from coordinator.training.environment import Environment
from coordinator.training.sites import ask_sites, briefly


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
