"""What a receipt says: the in-toto predicate of one removal."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from protocol.crypto.keys import Signed, framed, sha256
from protocol.model.canary import Canary
from protocol.model.manifest import Version
from protocol.origins import microseconds
from protocol.receipts.commitment import Commitment
from protocol.receipts.log import ModelReleased
from protocol.receipts.selector import Found, Selector

Verdict = Literal["passed", "failed", "inconclusive", "not measured", "not applicable"]
Strength = Literal["exact", "approximate", "suppressed"]
Scope = Literal["device", "rows", "class", "own"]  # the last: rows of the coordinator
Settings = dict[str, float | int | str | bool]


class Check(Struct, frozen=True):
    name: str
    verdict: Verdict
    summary: str
    figures: dict[str, float] = {}
    required: bool = True


class Consent(Struct, frozen=True):
    """The device's own signature under its withdrawal."""

    key: bytes
    withdrawal: Signed


class DeletionRequest(Struct, frozen=True):
    """As it was received."""

    number: int
    scope: Scope
    subjects: list[str]  # device pseudonyms, one class name, or how many of its own rows
    received: datetime
    salt: bytes
    compromised: bool = False
    consent: Consent | None = None
    rows: bytes = b""  # keyed digests of the coordinator's own, by which a restore finds them
    role: str = ""  # of whoever asked: owner (of the folder), operator (by a token) or device
    reference: str = ""  # the asker's own, such as a case number
    # Of an erasure, whose scope is "rows". Without subjects, the operator's covers every device.
    selector: Selector | None = None
    binding: int = 1  # which form its commitment has. Releases before 0.3.0 had the first

    @property
    def of_devices(self) -> bool:
        return self.scope in ("device", "rows")

    @property
    def order(self) -> Selector | None:
        """What the operator has told devices to erase."""
        return None if self.consent else self.selector

    def orders(self, device: str) -> bool:
        return self.order is not None and (not self.subjects or device in self.subjects)

    def commitment(self) -> str:
        fields = (self.salt, str(self.number), self.scope, *self.subjects)
        if self.binding == 1:
            return sha256(framed("rescind/request", *fields)).hex()
        terms = str(microseconds(self.received)), self.selector.terms() if self.selector else b""
        return sha256(framed("rescind/request/2", *terms, *fields)).hex()


class CanaryTest(Struct, frozen=True):
    """A retired canary, revealed so that anyone can repeat the test."""

    device: str
    canary: Canary
    live: list[int]
    before: float
    after: float
    lowest: float
    highest: float
    peak: float
    model: str = ""  # the digest of the one that `after` is of, if an earlier stage released it


class Attempt(Struct, frozen=True):
    """A method that was skipped, or tried and refused."""

    method: str
    refusal: str
    checks: list[Check] = []


class WatchedRound(Struct, frozen=True):
    commitment: Commitment
    deviation: float  # of the revealed gradient from the coordinator's reference
    tolerance: float


class Steering(Struct, frozen=True):
    """How `arfu` steered and watched one request."""

    wave: int  # requests of one wave ran together
    head_rates: list[list[float]]  # by block and head, as a share of the full rate
    conflict_heads: list[tuple[int, int]]
    layers: list[Literal["protected", "suspect", "standard"]]
    rounds: list[WatchedRound]


class Cost(Struct, frozen=True):
    seconds: float = 0.0
    bytes: int = 0
    device_steps: int = 0


class Erased(Struct, frozen=True):
    """What an erasure found, by each device's signed word and the coordinator's own search."""

    found: Found  # at the devices and the coordinator together
    searched: int  # devices
    affected: list[str] = []  # devices whose contribution had to leave the model
    outstanding: list[
        str
    ] = []  # devices that have yet to search; unless affected, their part stays
    own: Found = Found()
    earlier_traces: bool = False  # of data that left approximately before, and cannot be searched
    deadline: datetime | None = None  # at which the part of an outstanding device leaves
    gone: list[str] = []  # devices that never searched, and that the operator has given up
    forgetful: int = 0  # devices that no longer held all that they had taught
    clean_from: Version | None = None  # no model since needs wiping, if not the receipt's own

    @property
    def awaited(self) -> set[str]:
        """The outstanding devices whose part is still in the model."""
        return set(self.outstanding) - set(self.affected)


class Removal(Struct, frozen=True):
    fleet: str
    request: DeletionRequest
    method: str
    strength: Strength
    settings: Settings
    before: ModelReleased
    after: ModelReleased
    forgetting_shown: bool
    checks: list[Check]
    canaries: list[CanaryTest]
    commitments: list[str]  # one for each round in which devices sent updates
    escalations: list[Attempt]
    masked: list[str]  # classes that this removal took out of the model
    notes: list[str]
    cost: Cost
    unconfirmed: list[str]  # devices that had not confirmed the wipe order at signing
    issued: datetime
    steering: Steering | None = None
    diagnostics: dict[str, float] = {}  # what the method saw on its way; no verdict rests on it
    erased: Erased | None = None
    stage: int = 1  # each receipt of a request sums up all its stages so far
    model_file: str = ""  # the SHA-256 of the file of the model `after`

    @property
    def is_final(self) -> bool:
        return not (self.erased and self.erased.outstanding)

    @property
    def is_complete(self) -> bool:
        """Final, with nothing that could not be searched. Only then is the request met."""
        erased = self.erased
        return self.is_final and not (erased and (erased.found.unsearched or erased.earlier_traces))

    @property
    def is_shown(self) -> bool:
        """Receipts of earlier releases said so of an incomplete erasure too."""
        return self.forgetting_shown and self.is_complete

    @property
    def can_be_more_exact(self) -> bool:
        return self.strength != "exact" or bool(self.erased and self.erased.earlier_traces)

    @property
    def first_clean_model(self) -> Version:
        return (self.erased and self.erased.clean_from) or self.after.version

    @property
    def affected(self) -> list[str]:
        """The devices whose contribution had to leave. A search may find that none has to."""
        if self.erased:
            return self.erased.affected
        return self.request.subjects if self.request.of_devices else []


def sum_up(removal: Removal) -> str:
    if not removal.is_complete:
        return "incomplete, as not all could be searched" if removal.is_final else "still open"
    if removal.strength == "suppressed":
        return "suppressed, forgetting not shown"
    return "forgetting shown" if removal.forgetting_shown else "forgetting not shown"
