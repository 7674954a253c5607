"""The method's settings: as published, and as calibrated on real flows."""

from msgspec import Struct


class Profile(Struct, frozen=True):
    name: str
    calibrated: bool
    rounds: int = 20
    device_batches: int = 8
    learning_rate: float = 2e-3
    steps_per_round: int = 15
    forget_weight: float = 1.0
    settling_steps: int = 300
    recovery: bool = True
    # AHAG
    attribution: bool = True
    conflict_percentile: float = 75
    attenuation: float = 0.8
    # DPLCP
    probing: bool = True
    critical_drop: float = 5.0  # in points of macro-F1
    suspect_threshold: float = 3.0  # the paper's is on the discrepancy, ours on its honest spread
    suspect_boost: float = 5.0
    ewc: float = 400.0
    # MRIVA
    verification: bool = True
    reference_trials: int = 12
    tolerance: float = 3.0  # in standard deviations for the paper, in honest distances for us
    bad_round_budget: float = 0.2
    shadows: int = 16
    # The scheduler
    overlap: float = 0.3


CALIBRATED = Profile("calibrated", calibrated=True)
PAPER = Profile(
    "paper",
    calibrated=False,
    device_batches=1,
    learning_rate=0.01,
    steps_per_round=1,
    settling_steps=0,
    recovery=False,
    suspect_threshold=0.7,
    reference_trials=10,
    shadows=128,
)
PROFILES = {profile.name: profile for profile in (CALIBRATED, PAPER)}
