"""The method's settings: as published, and as calibrated on real flows."""

from typing import Literal

from msgspec import Struct, structs

from protocol.receipts.statement import Settings


class Profile(Struct, frozen=True):
    """The defaults are the calibrated ones. `docs/arfu.md` has the reason for each departure."""

    name: str
    # The update
    rounds: int = 5
    device_batches: int = 8
    learning_rate: float = 2e-3
    steps_per_round: int = 60
    bounded_loss: bool = True
    anchored: bool = True  # Adam steps beside a term that holds the seed rows, or else plain ascent
    forget_weight: float = 0.1
    subtracts_entry: bool = True
    settling_steps: int = 300
    recovery: bool = True
    # AHAG
    attribution: bool = True
    head_score: Literal["standardised", "raw"] = "standardised"
    sharpness: float = 3.0  # of the sigmoid, per unit of the score
    conflict_percentile: float = 75
    attenuation: float = 0.8
    # DPLCP
    probing: bool = True
    critical_drop: float = 5.0  # in points of macro-F1
    suspicion: Literal["over honest noise", "discrepancy"] = "over honest noise"
    suspect_threshold: float = 3.0
    refuses_suspects: bool = True  # or else their blocks learn faster
    suspect_boost: float = 5.0
    ewc: float = 400.0
    # MRIVA
    verification: bool = True
    reference_trials: int = 12
    matches_class_mix: bool = True
    tolerance_unit: Literal["honest distance", "standard deviation"] = "honest distance"
    tolerance: float = 3.0
    drops_flagged_rounds: bool = True
    bad_round_budget: float = 0.2
    shadows: int = 4
    needs_exposure: bool = True  # of withdrawn rows to the membership attack, before it starts
    deploys_on: Literal["checks", "belief"] = "checks"
    # The scheduler
    overlap: float = 0.3

    def settings(self) -> Settings:
        """As a receipt states them."""
        return {"calibrated": self.name == CALIBRATED.name, **structs.asdict(self)}


CALIBRATED = Profile("calibrated")
PAPER = Profile(
    "paper",
    rounds=20,
    device_batches=1,
    learning_rate=0.01,
    steps_per_round=1,
    bounded_loss=False,
    anchored=False,
    subtracts_entry=False,
    settling_steps=0,
    recovery=False,
    head_score="raw",
    sharpness=1.0,
    suspicion="discrepancy",
    suspect_threshold=0.7,
    refuses_suspects=False,
    reference_trials=10,
    matches_class_mix=False,
    tolerance_unit="standard deviation",
    drops_flagged_rounds=False,
    shadows=128,
    needs_exposure=False,
    deploys_on="belief",
)
PROFILES = {profile.name: profile for profile in (CALIBRATED, PAPER)}
