"""All that an audit may look at, besides the two models."""

from dataclasses import dataclass, field

from coordinator.store.ledger import Balance
from coordinator.store.own_rows import OwnRows
from coordinator.training.metrics import Predictions
from edge_sdk.common.learning.runtime import runtime_of
from protocol.model.canary import Canary
from protocol.model.manifest import Classes, Model
from protocol.receipts.statement import Check, Scope


@dataclass(frozen=True)
class Planted:
    """The canaries on which a device has trained, less those that a receipt has revealed."""

    device: str  # its pseudonym
    canaries: list[Canary]
    peak_z: float


@dataclass(frozen=True)
class Claim:
    """What one request wants out of the model."""

    scope: Scope
    sources: frozenset[str]
    strict: bool = False
    label: int | None = None  # of a class
    planted: list[Planted] = field(default_factory=list)  # for each device that shaped the model
    reported: list[Check] = field(default_factory=list)  # by the method, or by the device


@dataclass(frozen=True)
class Evidence:
    claims: dict[int, Claim]  # by request number
    lineage: frozenset[str]  # of the model after
    seed: OwnRows
    validation: OwnRows
    base: Balance
    excluded: list[int]  # classes that are forgotten, or about to be

    def predictions(self, model: Model, classes: Classes) -> Predictions:
        rows = self.validation.examples(model.encoder).without(classes.masked)
        threshold = model.description.threshold
        return Predictions.of(runtime_of(model), model.weights, rows, classes, threshold)

    def base_predictions(self, like: Model, classes: Classes) -> Predictions:
        rows = self.validation.examples(self.base.encoder).without(classes.masked)
        return Predictions.of(runtime_of(like), self.base.weights, rows, classes)
