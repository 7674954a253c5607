"""The release gate: may a training run's model go into service?

One site can hold a model back. It takes more than one to overrule an objection.
"""

from dataclasses import dataclass
from typing import Literal

from coordinator.audit import sites as site_scores
from coordinator.audit.utility import MARGIN, release_check
from coordinator.store.scores import SiteCells
from coordinator.training.metrics import Predictions
from coordinator.wording import abridged

_OUTCLASSED = 2.0  # times the macro-F1 of the model in service


@dataclass(frozen=True)
class Ruling:
    outcome: Literal["released", "held", "rejected"]
    note: str = ""


def rule(
    before: Predictions,
    after: Predictions,
    sites: SiteCells,
    *,
    is_blank: bool = False,
    is_first: bool = False,
    restores: bool = False,
) -> Ruling:
    """`before` and `after` are on the coordinator's validation rows, of which there may be none.

    A first model of the fleet's follows one that the coordinator's rows alone have shaped, and
    which may well suit the site that they came from better. A model that `restores`
    detection may alert on what one site calls benign: that site's labels are what took it away.
    """
    if not (sites or len(before.labels)):
        return Ruling("released", "Nothing could judge it: no site answered with held-back rows.")
    if is_blank:
        return Ruling("released")
    found = {name: site_scores.losses(cells, before.classes) for name, cells in sites.items()}
    objections = [f"{name} ({'; '.join(losses)})" for name, losses in found.items() if losses]
    at_sites = f"It is clearly worse at {abridged(objections, 5)}." if objections else ""
    own = release_check(before, after)
    # A model that calls all flows alike, as after a restore without rows, is no standard.
    at_home = own.summary if own.verdict == "failed" and len(set(before.predicted)) > 1 else ""
    if not (at_sites or at_home):
        return Ruling("released")
    objectors = [cells for name, cells in sites.items() if found[name]]
    is_lone = len(objectors) == 1 and not at_home
    if restores and is_lone and site_scores.only_alerts_more(objectors[0], before.classes):
        return Ruling("released", f"{at_sites} But it catches attacks again that had been lost.")
    figures = site_scores.fleet_figures(sites, before.classes) if sites else [(0.0, 0.0)]
    is_better = all(new > old + MARGIN for old, new in figures)
    is_outclassed = is_first or all(new >= _OUTCLASSED * old for old, new in figures)
    concerns = f"{at_sites} {at_home}".strip()
    if is_better and (is_outclassed or not at_sites):
        old, new = figures[0]
        gain = f"But at all sites together, macro-F1 rose from {old:.1f} to {new:.1f}."
        return Ruling("released", f"{concerns} {gain}")
    return Ruling("rejected" if at_home and not is_better else "held", concerns)
