"""FedDAM's settings: as published, and as calibrated for a detector."""

from typing import Literal, get_args

from msgspec import Struct

from protocol.model.tensors import Codec
from protocol.wire.steps import Momenta

Aggregation = Literal["fedavg", "fedprox", "fednova"]


class Profile(Struct, frozen=True):
    """The defaults are the calibrated ones. `docs/methods.md` has the reason for each departure."""

    name: str = "calibrated"
    own_targets: bool = True  # devices aim at the model's own outputs, not at labels
    root_weights: bool = True  # devices weigh by the square root of their rows
    tie_slack: float = 0.25  # points of accuracy within which a class's stronger overwrite wins
    headroom: float = 0.75  # of the tolerance for a class, kept free where a strength allows it
    gentler_retry: bool = True  # if even the weakest overwrite of a class costs accuracy
    loss_bound: float | None = None  # that rows must cross; without one, their held-out loss
    rounds: int = 5
    participation: float = 0.2
    local_steps: int = 100
    most_epochs: int | None = None  # if set, small devices take fewer steps
    learning_rate: float = 0.05
    blend: float = 0.3
    momenta: Momenta = Momenta()
    class_strengths: tuple[float, ...] = (0.3, 1.0, 3.0, 10.0)
    row_strengths: tuple[float, ...] = (0.1, 0.2, 0.4, 0.8, 2.0, 5.0)  # for devices too
    aggregation: Aggregation = "fedavg"
    codec: Codec = "int8"

    @property
    def proximal(self) -> float:
        return 0.01 if self.aggregation == "fedprox" else 0.0


CALIBRATED = Profile()
PAPER = Profile(
    "paper",
    own_targets=False,
    root_weights=False,
    tie_slack=0,
    headroom=0,
    gentler_retry=False,
    loss_bound=1.5,
)
PROFILES = {profile.name: profile for profile in (CALIBRATED, PAPER)}
AGGREGATIONS: dict[str, Aggregation] = {name: name for name in get_args(Aggregation)}
