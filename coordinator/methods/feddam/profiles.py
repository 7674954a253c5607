"""FedDAM's settings: as published, and as calibrated for a detector."""

from typing import Literal

from msgspec import Struct

from protocol.steps import Momenta
from protocol.tensors import Codec

Aggregation = Literal["fedavg", "fedprox", "fednova"]


class Profile(Struct, frozen=True):
    calibrated: bool = True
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
PAPER = Profile(calibrated=False)
PROFILES = {"calibrated": CALIBRATED, "paper": PAPER}
