"""The computations that a coordinator can ask of a device, and their replies."""

import math
from typing import Annotated

from msgspec import Meta, Struct, field

from protocol.model.canary import Canary
from protocol.model.encoder import Encoder
from protocol.model.manifest import Description, Graphs
from protocol.model.statistics import PackedStatistics
from protocol.model.tensors import Tensor
from protocol.receipts.inputs import SignedInput
from protocol.receipts.selector import Selector
from protocol.wire.messages import MAX_CLASSES, ClassCounts, Count

MOST_JUDGED = 2000  # held-back rows of one class, on one device
# Even steps in the log-odds, since a threshold may lie very near to 0 or to 1.
SCORE_EDGES = (*(1 / (1 + math.exp(-step / 32)) for step in range(-512, 513)), 1.0)

Serial = Annotated[int, Meta(ge=0, le=2**62)]
Label = Annotated[int, Meta(ge=0, lt=MAX_CLASSES)]
StepCount = Annotated[int, Meta(ge=1, le=100_000)]
Rate = Annotated[float, Meta(ge=0, le=1000)]
Share = Annotated[float, Meta(ge=0, le=1)]
Cosine = Annotated[float, Meta(ge=-1, le=1)]
Loss = Annotated[float, Meta(ge=0, le=1e9)]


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
    tilt: Share = 0.0  # a row is drawn in proportion to its class's count to the minus this
    graphs: Graphs | None = None  # in place of the installed ones, while the fleet switches
    gradient: bool = False  # take no step, and reply with minus the batches' mean gradient


class Update(Struct, frozen=True):
    """The change from the values that the device decoded, in the codec that they came in."""

    delta: Tensor


class Target(Struct, frozen=True, omit_defaults=True):
    """The rows to forget: a class's, a withdrawal's, or for the withdrawal "" all that train."""

    label: int | None = None
    withdrawal: str | None = None


class Momenta(Struct, frozen=True, omit_defaults=True):
    forget: Share = 0.7
    retain: Share = 0.9
    forget_weight: Rate = 1.0
    retain_weight: Rate = 0.2


class Overwrite(_Step, frozen=True, omit_defaults=True):
    """FedDAM steps on an auxiliary head over the installed model. The reply is `Overwritten`."""

    head: Tensor  # without data, all zeros
    target: Target
    strength: Rate
    steps: StepCount
    learning_rate: Rate
    blend: Rate
    momenta: Momenta = Momenta()
    proximal: Rate = 0.0
    calibrated: bool = True


class Alignment(Struct, frozen=True):
    """Means over the steps that had both a retain and a forget gradient."""

    opposed_share: Share
    gradient_cosine: Cosine
    forget_alignment: Cosine  # of the step that was taken
    retain_alignment: Cosine


class Overwritten(Update, frozen=True):
    alignment: Alignment | None = None


class Appraise(_Step, frozen=True):
    """Judge the target's rows without and with an auxiliary head. The reply is an `Appraisal`."""

    head: Tensor
    blend: Rate
    target: Target


class Familiarity(Struct, frozen=True):
    """How a model's confidence on rows differs from that on held-out rows of the same classes."""

    loss: Loss
    held_out_loss: Loss
    auc: Share
    true_positives: Share  # at 1% false positives


class Appraisal(Struct, frozen=True):
    before: Familiarity
    after: Familiarity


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


class Tally(_Step, frozen=True):
    """Count the training rows that reach each pair of a forest's leaves. The reply is `Tallied`."""

    known: bytes = b""  # the digest of the statistics that the coordinator holds, if it has any
    number: Count = 0  # of the tally that gave those
    encoder: Encoder | None = None  # in place of the installed one
    recount: bool = False  # count only what is left of that tally's rows
    without: Selector | None = None  # for a trial: as if these flows had been erased too
    held: Annotated[list[Count], Meta(max_length=8)] = []  # all tallies that a model may come from
    device: Annotated[str, Meta(max_length=64)] = ""  # its pseudonym
    serial: Serial = 0  # which grows from task to task. Without one, nothing is signed


class Tallied(Struct, frozen=True):
    packed: PackedStatistics = field(name="sheet")
    is_change: bool  # from the known statistics
    number: Count  # by which a recount can name these rows
    signed: SignedInput | None = None  # for all of its counts, also where it sends their change


class Evaluate(_Step, frozen=True):
    """Answer the held-back rows with the installed model and a candidate. The reply is `Scores`."""

    candidate: Description  # unsigned, so that it can never pass for a release
    parts: list[bytes]  # those that the installed model lacks, each zlib-compressed


class EvaluateWithdrawn(Evaluate, frozen=True):
    """Likewise for the rows under a withdrawal."""

    withdrawal: str


class Cell(Struct, frozen=True, array_like=True):
    """How many distinct rows of a class got this pair of answers."""

    label: Label
    before: Label
    after: Label
    rows: Annotated[int, Meta(ge=1, le=MOST_JUDGED)]


class Scores(Struct, frozen=True):
    cells: Annotated[list[Cell], Meta(max_length=2**14)]


class EvaluateCorrection(_Step, frozen=True):
    """Answer the held-back rows without and with the site's correction. The reply is `Scores`."""


class Gauge(Evaluate, frozen=True):
    """Score the held-back benign rows with a candidate. The reply is `Gauged`."""


class Gauged(Struct, frozen=True):
    """Distinct rows by the first of `SCORE_EDGES` that their alert score does not exceed."""

    rows: list[tuple[Annotated[int, Meta(ge=0, lt=len(SCORE_EDGES))], Annotated[int, Meta(ge=1)]]]


class Search(_Step, frozen=True):
    """Count the flows that an erasure would delete. The reply is `Found`."""

    selector: Selector


Step = (
    Train
    | Tally
    | Gauge
    | Evaluate
    | EvaluateCorrection
    | EvaluateWithdrawn
    | Overwrite
    | Appraise
    | Survey
    | Commit
    | Reveal
    | Infer
    | Search
)
