"""MRIVA, the manipulation-resistant iterative verification: judge each round's gradient
against those that the coordinator's validation rows give.
"""

from dataclasses import dataclass

import numpy as np

from coordinator.models.neural.base import network_of
from coordinator.models.neural.network import to_numpy
from coordinator.training.environment import Environment
from coordinator.unlearning.arfu import kernels
from coordinator.unlearning.arfu.profiles import Profile
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats, Ints
from protocol.wire.steps import Census


@dataclass(frozen=True)
class Reference:
    trials: Floats  # (trials, weights), each from one batch
    mean: Floats
    noise_share: float  # an honest device's squared distance from `mean`, in one trial's variances

    def honest_distance(self, part: Ints | slice) -> float:
        return float(np.sqrt(self.noise_share * self.trials[:, part].var(axis=0, ddof=1).sum()))

    def judge(self, gradient: Floats, watched: Ints, profile: Profile) -> tuple[float, float]:
        """The deviation and its tolerance. The paper looks at the `watched` weights only."""
        offset = (gradient - self.mean).astype(np.float64)
        if profile.tolerance_unit == "honest distance":
            tolerance = profile.tolerance * self.honest_distance(slice(None))
            return float(np.linalg.norm(offset)), tolerance
        distances = np.linalg.norm((self.trials - self.mean)[:, watched], axis=1)
        tolerance = float(distances.mean() + profile.tolerance * distances.std())
        return float(np.linalg.norm(offset[watched])), tolerance


def draw_reference(
    env: Environment, weights: Floats, rows: Examples, census: Census, profile: Profile
) -> Reference:
    """Unless the batches have the device's class mix, its skew would look like cheating."""
    chances = rows.copies.astype(np.float64)
    if profile.matches_class_mix:
        theirs, ours = np.array(census.counts) + 1e-9, rows.counts(len(census.counts))
        chances *= theirs[rows.labels] / ours[rows.labels]
    chances /= chances.sum()
    size = env.engine.graphs.batch
    draws = env.random.choice(len(rows), (profile.reference_trials, size), p=chances)
    arguments = network_of(env).tensors(weights, rows.inputs[draws], rows.labels[draws])
    trials = to_numpy(kernels.forget_gradients(network_of(env), profile.bounded_loss, *arguments))
    # Both sides draw few batches, and from rows that are themselves only a sample. A device that
    # claims to have fewer rows than one batch gains no more room by it.
    populations = size * (float(chances @ chances) + 1 / max(census.distinct, size))
    share = 1 / profile.device_batches + 1 / profile.reference_trials + populations
    return Reference(trials, trials.mean(axis=0), share)
