"""Is the new model clearly worse than the old one, on the validation rows?"""

import math
from statistics import NormalDist

import numpy as np

from coordinator.learning.metrics import Answers
from protocol.arrays import Ints
from protocol.statement import Check, Verdict

NAME = "utility"
LEAST_ROWS = 20  # distinct validation rows, for a class to have a say
_F1_MARGIN = 4.0
_FALSE_ALARM_MARGIN = 5.0
_CLASS_MARGIN = 25.0
_RESAMPLES = 200
_ALPHA = 0.05


def supported_classes(labels: Ints) -> list[int]:
    return [int(index) for index in np.flatnonzero(np.bincount(labels) >= LEAST_ROWS)]


def release_check(before: Answers, after: Answers) -> Check:
    """Fails on a drop in macro-F1 that is both large and significant."""
    judged = supported_classes(before.labels)
    if len(judged) < 2:
        return Check(NAME, "inconclusive", f"Under two classes have {LEAST_ROWS} validation rows.")
    old, new = before.macro_f1(judged), after.macro_f1(judged)
    figures = {
        "macro_f1_before": old,
        "macro_f1_after": new,
        "false_alarms_before": before.false_alarms(),
        "false_alarms_after": after.false_alarms(),
    }
    worse = old - new > _F1_MARGIN and _least_drop(before, after, judged) > 0
    verdict: Verdict = "failed" if worse else "passed"
    summary = f"Validation macro-F1 went from {old:.1f} to {new:.1f}."
    return Check(NAME, verdict, summary, {key: round(x, 2) for key, x in figures.items()})


def utility_check(before: Answers, after: Answers, base: Answers) -> Check:
    """The release check, and vetoes for false alarms and for a class that collapses.

    A removal may cost what only the removed data taught, so a veto needs the model to fall
    behind the `base` as well, which never saw any device.
    """
    check = release_check(before, after)
    if check.verdict != "passed":
        return check
    judged, names = supported_classes(before.labels), before.classes.names
    problems = [
        f"F1 of {names[index]} fell from {before.macro_f1([index]):.0f} "
        f"to {after.macro_f1([index]):.0f}."
        for index in judged
        if all(_collapsed(old, after, index, len(judged)) for old in (before, base))
    ]
    if after.false_alarms() > max(before.false_alarms(), base.false_alarms()) + _FALSE_ALARM_MARGIN:
        problems.append(
            f"False alarms rose from {before.false_alarms():.1f}% to {after.false_alarms():.1f}%."
        )
    return Check(
        NAME,
        "failed" if problems else "passed",
        " ".join([check.summary, *problems]),
        check.figures,
    )


def _least_drop(before: Answers, after: Answers, judged: list[int]) -> float:
    """The lower end of a paired bootstrap interval."""
    size = len(before.labels)
    resamples = np.random.default_rng(0).integers(size, size=(_RESAMPLES, size))
    drops = [before[rows].macro_f1(judged) - after[rows].macro_f1(judged) for rows in resamples]
    return float(np.quantile(drops, _ALPHA))


def _collapsed(old: Answers, new: Answers, index: int, tests: int) -> bool:
    """The class's F1 is halved, by a wide margin, and McNemar's test on its rows agrees.

    Recall alone would not do: where identical flows carry several labels, it swings between
    those classes from one honest training to the next.
    """
    old_f1 = old.macro_f1([index])
    if new.macro_f1([index]) > min(old_f1 / 2, old_f1 - _CLASS_MARGIN):
        return False
    was_right, is_right = (answers.among([index]).predicted == index for answers in (old, new))
    lost, gained = int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum())
    return lost - gained > math.sqrt(lost + gained) * NormalDist().inv_cdf(1 - _ALPHA / tests)
