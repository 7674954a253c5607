"""What the sites' scores say of a new model. Any one site may be lying."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from coordinator.audit import utility
from coordinator.store.scores import SiteCells
from coordinator.training.metrics import Predictions
from protocol.arrays import Mask
from protocol.model.manifest import Classes
from protocol.receipts.statement import Check
from protocol.wire.steps import Cell

NAME = "sites"
_DETECTED, _FALSE_ALARMS = "attacks detected", "false alarms"
_CHANCE = 1e-3  # that so lopsided a loss is luck; it takes ten rows at the least
_RECALL_SHARE = 1 / 3  # of the rows of a class that were named rightly
_SIDE_SHARE = 0.1  # of all attack rows, or all benign ones


def losses(cells: Sequence[Cell], classes: Classes) -> list[str]:
    """In words, where the new model is clearly worse at one site."""
    return list(_losses(*Predictions.paired(cells, classes)))


def only_alerts_more(cells: Sequence[Cell], classes: Classes) -> bool:
    """Whether it is clearly worse at a site on none but its benign rows."""
    return not losses([cell for cell in cells if cell.label not in classes.benign], classes)


def regains(cells: Sequence[Cell], classes: Classes, best_so_far: float) -> bool:
    """Whether it clearly catches more at a site, and no more than an earlier model did there."""
    attacks = [cell for cell in cells if cell.label not in classes.benign]
    before, after = Predictions.paired(attacks, classes)
    has_gained = any(loss.startswith(_DETECTED) for loss in _losses(after, before))
    return has_gained and after.detected() <= best_so_far + 100 * _SIDE_SHARE


def fleet_figures(sites: SiteCells, classes: Classes) -> list[tuple[float, float]]:
    """Macro-F1 before and after: of all sites together, and then without each in turn."""
    tallies = np.array(
        [list(map(_tally, Predictions.paired(cells, classes))) for cells in sites.values()]
    )
    pooled = tallies.sum(axis=0)
    return [
        (_macro_f1(before), _macro_f1(after)) for before, after in [pooled, *(pooled - tallies)]
    ]


def is_harmed(sites: SiteCells, classes: Classes) -> bool:
    """Whether all sites' rows fail the utility check, or one site's alerts are clearly worse."""
    pooled = Predictions.paired([cell for cells in sites.values() for cell in cells], classes)
    found = (loss for cells in sites.values() for loss in losses(cells, classes))
    is_worse_at_one = any(loss.startswith((_DETECTED, _FALSE_ALARMS)) for loss in found)
    return is_worse_at_one or utility.release_check(*map(_singly, pooled)).verdict == "failed"


def sites_check(sites: SiteCells, classes: Classes) -> Check:
    """For a receipt, which names no site. A removal is made whatever they say."""
    if not sites:
        return Check(NAME, "not measured", "No site was there to judge it.", required=False)
    worse = sum(bool(losses(cells, classes)) for cells in sites.values())
    rows = sum(cell.rows for cells in sites.values() for cell in cells)
    before, after = fleet_figures(sites, classes)[0]
    summary = (
        f"On {rows:,} held-back rows of {len(sites):,} site(s), macro-F1 went from {before:.1f} to "
        f"{after:.1f}, by their own account. It is clearly worse at {worse or 'none'} of them."
    )
    figures = {"sites": len(sites), "rows": rows, "sites_worse": worse}
    scored = figures | {"macro_f1_before": round(before, 2), "macro_f1_after": round(after, 2)}
    return Check(
        NAME,
        "failed" if worse else "passed",
        summary,
        {name: float(value) for name, value in scored.items()},
        required=False,
    )


def _losses(before: Predictions, after: Predictions) -> Iterator[str]:
    classes, labels, rows = before.classes, before.labels, before.copies

    def fell(among: Mask, was_right: Mask, is_right: Mask, least: float) -> bool:
        from scipy.special import bdtr

        lost, gained = (
            int(rows[among & one & ~other].sum())
            for one, other in ((was_right, is_right), (is_right, was_right))
        )
        return lost - gained >= max(1, least) and bdtr(gained, lost + gained, 0.5) < _CHANCE

    named = before.predicted == labels, after.predicted == labels
    for label in map(int, np.unique(labels)):
        among = labels == label
        if fell(among, *named, _RECALL_SHARE * rows[among & named[0]].sum()):
            old, new = before[among].accuracy(), after[among].accuracy()
            yield f"recall of {classes.names[label]} fell from {old:.0f}% to {new:.0f}%"
    benign = before.labels_in(classes.benign)
    sided = [np.isin(each.predicted, classes.benign) == benign for each in (before, after)]
    if fell(~benign, sided[0], sided[1], _SIDE_SHARE * rows[~benign].sum()):
        yield f"{_DETECTED} fell from {before.detected():.0f}% to {after.detected():.0f}%"
    if fell(benign, sided[0], sided[1], _SIDE_SHARE * rows[benign].sum()):
        old, new = before.false_alarms(), after.false_alarms()
        yield f"{_FALSE_ALARMS} rose from {old:.0f}% to {new:.0f}%"


def _singly(answers: Predictions) -> Predictions:
    """A cell counts distinct rows, which the utility check must not take for copies of one."""
    each = answers[np.repeat(np.arange(len(answers.labels)), answers.copies)]
    return replace(each, copies=np.ones_like(each.labels))


def _tally(answers: Predictions) -> np.ndarray:
    """By class: its rows, the rows that were given its name, and those that were both."""
    labels, rows, size = answers.labels, answers.copies, len(answers.classes.names)
    parts = (
        (labels, rows),
        (answers.predicted, rows),
        (labels, rows * (labels == answers.predicted)),
    )
    return np.array([np.bincount(places, amounts, size) for places, amounts in parts])


def _macro_f1(tally: np.ndarray) -> float:
    actual, called, hits = tally[:, tally[0] > 0]
    return float(np.mean(200 * hits / (actual + called))) if len(hits) else 0.0
