"""`arfu`: honest and hostile withdrawals, alone and together, beside retraining and the paper."""

from collections.abc import Sequence

from benchmarks.suites.arfu.report import describe
from benchmarks.suites.arfu.targets import targets
from benchmarks.suites.arfu.trial import measure
from coordinator.demo import splits

__all__ = ["FOLDS", "SEEDS", "describe", "measure", "targets"]

FOLDS: Sequence[int | None] = range(splits.FOLDS)
SEEDS = (1,)
