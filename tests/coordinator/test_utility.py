"""The utility and release checks have three outcomes, each against the margin."""

import numpy as np
import pytest

from coordinator.audit.utility import MARGIN, release_check, utility_check
from coordinator.training.metrics import Predictions
from protocol.model.manifest import Classes

CLASSES = Classes(["Benign", "Flood", "Scan", "Worm"], benign=[0])
BENIGN, FLOOD, SCAN, WORM = range(4)


def pair(*kinds):
    """The answers before and after, from kinds of (rows, label, before, after[, copies])."""
    table = np.array([(*kind, 1)[:5] for kind in kinds])
    _, labels, before, after, copies = np.repeat(table, table[:, 0], axis=0).T
    return Predictions(labels, before, copies, CLASSES), Predictions(labels, after, copies, CLASSES)


def steady(rows, *labels):
    return [(rows, label, label, label) for label in labels]


@pytest.mark.parametrize(
    ("kinds", "verdict", "words"),
    [
        (steady(500, 0, 1, 2), "passed", "100.0 to 100.0"),
        ([*steady(5000, 0, 1, 2), (200, FLOOD, FLOOD, SCAN)], "passed", "100.0 to 98.7"),
        ([*steady(300, 0, 1), (200, SCAN, SCAN, FLOOD), *steady(100, 2)], "failed", "in macro-F1"),
        ([*steady(500, 0, 1, 2), *steady(17, WORM), (4, WORM, WORM, SCAN)], "inconclusive", "few"),
        ([*steady(500, 0, 1, 2), (10, WORM, WORM, SCAN)], "failed", "100.0 to 74.8"),
        ([*steady(30, 0, 1), (1, FLOOD, FLOOD, BENIGN, 5000)], "failed", "in macro-F1"),
        (
            [*steady(5000, 0), *steady(440, 1), (40, 1, 1, 0), (20, 1, 0, 0)],
            "failed",
            "detected from 96.0% to 88.0%",
        ),
        (
            [*steady(5000, 1, 2), *steady(435, 0), (40, 0, 0, 1), (25, 0, 1, 1)],
            "failed",
            "false alarms from 5.0% to 13.0%",
        ),
    ],
    ids=[
        "no change", "a sure loss within the margin", "a large loss", "four rows of 21",
        "a lost class", "a much-copied row", "missed attacks", "false alarms",
    ],
)  # fmt: skip
def test_a_loss_is_judged_against_the_margin(kinds, verdict, words):
    before, after = pair(*kinds)

    for check in (release_check(before, after), utility_check(before, after, base=before)):
        assert check.verdict == verdict
        assert words in check.summary


def test_what_the_base_lacks_too_does_not_refuse_a_removal_nor_pass_it():
    before, after = pair(*steady(5000, 1, 2), *steady(435, 0), (40, 0, 0, 1))
    assert utility_check(before, after, base=after).verdict == "inconclusive"


@pytest.mark.parametrize(
    ("margins", "wrong", "most"), [(0.5, "failed", 0.02), (1.5, "passed", 0.05)]
)
def test_chance_rarely_decides(margins, wrong, most):
    """Each attack is lost or gained by chance, so that the real loss in detection is known."""
    random, gained, verdicts = np.random.default_rng(0), 0.02, []
    lost = gained + margins * MARGIN / 100
    for _ in range(200):
        kept, down, up = random.multinomial(300, [1 - lost - gained, lost, gained])
        attacks = [(kept, 1, 1, 1), (down, 1, 1, 0), (up, 1, 0, 1)]
        verdicts.append(release_check(*pair(*steady(3000, 0), *attacks)).verdict)

    assert verdicts.count(wrong) <= most * len(verdicts)
