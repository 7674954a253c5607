"""Is the new model worse than the old one, on the validation rows, by more than a margin?

Each figure's loss gets an interval. It passes if that lies wholly within the margin. It fails if
the loss is beyond the margin, and the interval beyond half of it. Else it is inconclusive.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from coordinator.store.own_rows import OwnRows
from coordinator.training.metrics import Predictions
from protocol.arrays import Ints
from protocol.receipts.statement import Check, Verdict

NAME = "utility"
LEAST_ROWS = 20  # distinct validation rows, for a class's own figures to mean much
MARGIN = 4.0  # points of macro-F1, of attacks detected, and of false alarms
_CLASS_MARGIN = 25.0  # points of one class's F1
_WRONG_PASS, _WRONG_FAILURE = 0.05, 0.02  # the chances that are allowed
_DRAWS, _LEAST_DRAWS, _MOST_WEIGHTS = 1000, 200, 2**18
_PRIOR_ROWS = 0.5
_TITLES = {"macro_f1": "macro-F1", "detected": "attacks detected", "false_alarms": "false alarms"}

Draws = NDArray[np.float64]


@dataclass(frozen=True)
class _Losses:
    verdicts: dict[str, Verdict]  # by figure
    collapsed: set[int]  # classes


def supported_classes(labels: Ints) -> list[int]:
    return [int(index) for index in np.flatnonzero(np.bincount(labels) >= LEAST_ROWS)]


def can_judge(validation: OwnRows, excluded: list[int]) -> bool:
    return len(set(supported_classes(np.array(validation.labels, np.int64))) - set(excluded)) >= 2


def release_check(before: Predictions, after: Predictions) -> Check:
    """Of a training run."""
    return _check(before, after, base=None)


def utility_check(before: Predictions, after: Predictions, base: Predictions) -> Check:
    """Of a removal, which may cost what only the removed data taught. So macro-F1 alone can fail
    it outright; the rest must fall behind the `base` as well, which never saw any device.
    """
    return _check(before, after, base)


def wreck_note(base: Predictions, trained: Predictions) -> str:
    """Empty, unless the model that training began with is clearly the better one."""
    old, new = base.macro_f1(), trained.macro_f1()
    if new >= old or release_check(base, trained).verdict != "failed":
        return ""
    return (
        f"With the other devices, validation macro-F1 fell from {old:.1f} to {new:.1f}, so the "
        "model of the coordinator's rows alone was deployed. A device may send bad updates."
    )


def _check(before: Predictions, after: Predictions, base: Predictions | None) -> Check:
    if not len(before.labels):
        return Check(NAME, "inconclusive", "There is no validation row to judge by.")
    losses, old, new = _losses(before, after), _figures(before), _figures(after)
    failed = [name for name, verdict in losses.verdicts.items() if verdict == "failed"]
    unsure = [name for name, verdict in losses.verdicts.items() if verdict == "inconclusive"]
    refused = bool(failed or losses.collapsed)
    sentences = [
        f"Validation macro-F1 went from {old['macro_f1']:.1f} to {new['macro_f1']:.1f}"
        + (
            (
                f", attacks detected from {old['detected']:.1f}% to {new['detected']:.1f}%, and "
                f"false alarms from {old['false_alarms']:.1f}% to {new['false_alarms']:.1f}%"
            )
            if before.classes.benign
            else ""
        )
        + ".",
        f"Over {MARGIN:g} points were lost in {_listed(failed)}." if failed else "",
        *(
            f"F1 of {before.classes.names[index]} fell from {before.macro_f1([index]):.0f} "
            f"to {after.macro_f1([index]):.0f}."
            for index in sorted(losses.collapsed)
        ),
    ]
    verdict: Verdict = "failed" if refused else "inconclusive" if unsure else "passed"
    if refused and base and "macro_f1" not in failed:
        behind = _losses(base, after)
        if losses.collapsed.isdisjoint(behind.collapsed) and all(
            behind.verdicts[name] != "failed" for name in failed
        ):
            verdict = "inconclusive"
            sentences.append(
                "The base is not clearly better, so the removed data may have taught it."
            )
    elif verdict == "inconclusive":
        sentences.append(
            f"Too few rows to tell if over {MARGIN:g} points were lost in {_listed(unsure)}."
        )
    figures = {
        f"{name}_{moment}": round(found[name], 2)
        for name in _TITLES
        for moment, found in (("before", old), ("after", new))
    }
    return Check(NAME, verdict, " ".join(filter(None, sentences)), figures)


def _listed(names: list[str]) -> str:
    return " and ".join(_TITLES[name] for name in names)


def _figures(predictions: Predictions) -> dict[str, float]:
    return {
        "macro_f1": predictions.macro_f1(),
        "detected": predictions.detected(),
        "false_alarms": predictions.false_alarms(),
    }


def _losses(before: Predictions, after: Predictions) -> _Losses:
    labels, old, new, weights = _resample(before, after)
    is_benign = np.isin(np.arange(len(before.classes.names)), before.classes.benign)
    present = np.unique(labels)
    f1_before, f1_after = (_f1(labels, each, weights, present) for each in (old, new))
    verdicts = {"macro_f1": _verdict((f1_before - f1_after).mean(axis=1))}
    for name, side in (("detected", ~is_benign), ("false_alarms", is_benign)):
        if is_benign.any() and (rows := side[labels]).any():
            lost = 100.0 * side[old[rows]] - 100.0 * side[new[rows]]  # of those on the right side
            verdicts[name] = _verdict(weights[:, rows] @ lost / weights[:, rows].sum(axis=1))
    # F1 and not recall, which swings between classes whose flows are identical.
    excess = np.minimum(f1_before - f1_after - _CLASS_MARGIN, f1_before / 2 - f1_after)
    collapsed = present[np.quantile(excess, _WRONG_FAILURE / len(present), axis=0) > 0]
    return _Losses(verdicts, set(collapsed.tolist()) & set(supported_classes(before.labels)))


def _verdict(loss: Draws) -> Verdict:
    low, middle, high = np.quantile(loss, [_WRONG_FAILURE, 0.5, 1 - _WRONG_PASS])
    if high <= MARGIN:
        return "passed"
    return "failed" if middle > MARGIN and low > MARGIN / 2 else "inconclusive"


def _resample(before: Predictions, after: Predictions) -> tuple[Ints, Ints, Ints, Draws]:
    """A paired Bayesian bootstrap: kinds of row, by label and predictions, and draws of weights.

    Unlike the plain one, it never leaves a much-copied row out. Each class also gets half a row
    that was lost and half a row that was gained, so that a handful which agree prove little.
    """
    rows = np.stack([before.labels, before.predicted, after.predicted, before.copies], axis=1)
    kinds, counts = np.unique(rows, axis=0, return_counts=True)
    sizes, present = np.bincount(before.labels), np.unique(before.labels)
    by_size = present[np.argsort(-sizes[present], kind="stable")].tolist()
    imagined = []
    for label in by_size:
        benign = label in before.classes.benign
        across = (other for other in by_size if (other in before.classes.benign) != benign)
        wrong = next(across, (label + 1) % len(before.classes.names))
        imagined += [(label, label, wrong, 1), (label, wrong, label, 1)]
    labels, old, new, copies = np.concatenate([kinds, imagined]).T
    shapes = np.concatenate([counts, np.full(len(imagined), _PRIOR_ROWS)])
    draws = int(np.clip(_MOST_WEIGHTS // len(shapes), _LEAST_DRAWS, _DRAWS))
    return (
        labels,
        old,
        new,
        copies * np.random.default_rng(0).gamma(shapes, size=(draws, len(shapes))),
    )


def _f1(labels: Ints, predicted: Ints, weights: Draws, present: Ints) -> Draws:
    """By draw and present class."""
    size = max(labels.max(), predicted.max()) + 1

    def by_class(classes: Ints, amounts: Draws) -> Draws:
        places = size * np.arange(len(amounts))[:, None] + classes
        sums = np.bincount(places.ravel(), amounts.ravel(), size * len(amounts))
        return np.asarray(sums.reshape(-1, size)[:, present], np.float64)

    hits = by_class(labels, weights * (labels == predicted))
    return 200 * hits / (by_class(labels, weights) + by_class(predicted, weights))
