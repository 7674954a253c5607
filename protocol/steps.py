"""The computations that a coordinator can ask of a device, and their replies."""

from typing import Annotated

from msgspec import Meta, Struct

from protocol.canary import Canary
from protocol.encoder import Encoder
from protocol.tensors import Tensor

StepCount = Annotated[int, Meta(ge=1, le=100_000)]
Rate = Annotated[float, Meta(ge=0, le=1000)]


class _Step(Struct, frozen=True, tag=str.lower, tag_field="t"):
    pass


class Train(_Step, frozen=True):
    """Adam steps on the whole network. The reply is an `Update`."""

    weights: Tensor
    steps: StepCount
    learning_rate: Rate
    fleet_counts: list[int]
    canary: Canary | None = None
    encoder: Encoder | None = None  # in place of the installed one, while retraining


class Overwrite(_Step, frozen=True):
    """FedDAM steps on an auxiliary head over the installed model. The reply is an `Update`."""

    head: Tensor
    forget_class: int
    decoys: list[int]  # the labels that may overwrite a forgotten row's own
    strength: Rate
    steps: StepCount
    learning_rate: Rate
    blend: Rate
    fleet_counts: list[int]


class Update(Struct, frozen=True):
    """The change from the values that the device decoded, in the codec that they came in."""

    delta: Tensor


Step = Train | Overwrite
