"""The computations that a coordinator can ask of a device, and their replies."""

from typing import Annotated

from msgspec import Meta, Struct

from protocol.canary import Canary
from protocol.encoder import Encoder
from protocol.messages import ClassCounts, Count
from protocol.tensors import Tensor

StepCount = Annotated[int, Meta(ge=1, le=100_000)]
Rate = Annotated[float, Meta(ge=0, le=1000)]
Share = Annotated[float, Meta(ge=0, le=1)]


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


class Update(Struct, frozen=True):
    """The change from the values that the device decoded, in the codec that they came in."""

    delta: Tensor


class Survey(_Step, frozen=True):
    """Describe the rows under a withdrawal. The reply is a `Census`."""

    withdrawal: str


class Census(Struct, frozen=True):
    counts: ClassCounts
    distinct: Count
    centroid_class: Count  # what the head calls the mean of the rows' features


class Commit(_Step, frozen=True):
    """Compute a round's forget gradient, and keep it. The reply is a `Commitment` to it."""

    withdrawal: str
    round: StepCount
    previous: bytes  # the last round's commitment, or empty
    weights: Tensor
    steps: StepCount  # batches to average over
    bounded: bool  # the loss is -log(1 - p / 2), or else log p
    fleet_counts: list[int]
    canary: Canary | None = None


class Reveal(_Step, frozen=True):
    """Open the last commitment. The reply is an `Opening`."""

    withdrawal: str
    round: StepCount


class Infer(_Step, frozen=True):
    """Run a membership attack on the withdrawn rows. The reply is an `Exposure`."""

    withdrawal: str
    shadows: list[Tensor]
    weights: Tensor  # the model after unlearning; the installed one is the model before


class Exposure(Struct, frozen=True):
    """Areas under the ROC curve, and their standard error if the attack is only guessing."""

    before: Share
    after: Share
    error: Share


Step = Train | Overwrite | Survey | Commit | Reveal | Infer
