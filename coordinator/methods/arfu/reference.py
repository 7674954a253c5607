"""MRIVA's yardstick: the forget gradients that the coordinator's validation rows give."""

from dataclasses import dataclass

import numpy as np

from coordinator.learning.context import Context
from coordinator.methods.arfu import kernels
from coordinator.methods.arfu.profiles import Profile
from coordinator.networks.network import to_numpy
from edge_sdk.training import Examples
from protocol.arrays import Floats, Ints
from protocol.steps import Census


@dataclass(frozen=True)
class Reference:
    trials: Floats  # (trials, weights), each from one batch
    mean: Floats
    noise_share: float  # an honest device's squared distance from `mean`, in one trial's variances

    def honest_distance(self, part: Ints | slice) -> float:
        return float(np.sqrt(self.noise_share * self.trials[:, part].var(axis=0, ddof=1).sum()))

    def judge(self, gradient: Floats, watched: Ints, profile: Profile) -> tuple[float, float]:
        """The deviation and its tolerance. The paper looks at the `watched` weights only."""
        part = slice(None) if profile.calibrated else watched
        deviation = float(np.linalg.norm((gradient - self.mean)[part].astype(np.float64)))
        if profile.calibrated:
            return deviation, profile.tolerance * self.honest_distance(part)
        distances = np.linalg.norm((self.trials - self.mean)[:, part], axis=1)
        return deviation, float(distances.mean() + profile.tolerance * distances.std())


def draw_reference(
    context: Context,
    weights: Floats,
    rows: Examples,
    census: Census,
    profile: Profile,
) -> Reference:
    """Calibrated batches have the device's class mix, or its skew would look like cheating."""
    chances = rows.copies.astype(np.float64)
    if profile.calibrated:
        chances *= (np.array(census.counts) + 1e-9)[rows.labels] / rows.counts(len(census.counts))[
            rows.labels
        ]
    chances /= chances.sum()
    size = context.engine.graphs.batch
    draws = context.random.choice(len(rows), (profile.reference_trials, size), p=chances)
    arguments = context.network.tensors(weights, rows.inputs[draws], rows.labels[draws])
    trials = to_numpy(kernels.forget_gradients(context.network, profile.calibrated, *arguments))
    # Both sides draw few batches, and from rows that are themselves only a sample. A device that
    # claims to have fewer rows than one batch gains no more room by it.
    populations = size * (float(chances @ chances) + 1 / max(census.distinct, size))
    share = 1 / profile.device_batches + 1 / profile.reference_trials + populations
    return Reference(trials, trials.mean(axis=0), share)
