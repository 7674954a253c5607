"""The stored documents. A new field needs a default, so that older folders still open."""

from datetime import date, datetime, time, timedelta, timezone
from typing import Literal

from msgspec import Struct, field

from coordinator.store.authority import Authority
from protocol.crypto.keys import PublicKeys, Signed
from protocol.model.canary import Canary
from protocol.model.manifest import Graphs, Version
from protocol.model.tensors import Codec
from protocol.receipts.log import ModelReleased
from protocol.receipts.selector import Selector
from protocol.receipts.statement import Attempt, DeletionRequest, Erased, Removal
from protocol.receipts.withdrawal import Wipe
from protocol.transport.broker import Access
from protocol.transport.link import Outage
from protocol.wire.messages import PROTOCOL, Compliance
from protocol.wire.ticket import Fleet

RequestState = Literal[
    "received", "scheduled", "unlearning", "auditing", "escalated", "awaiting", "deployed", "failed"
]
RunState = Literal["queued", "running", "published", "held", "discarded", "rejected", "failed"]
Stage = RequestState | Literal["shipping"]

TOO_FREQUENT = "too frequent"  # among the reasons for which messages are dropped

# A way back to `scheduled` is a restart, an attempt that is made again, a new stage, or `retry`.
# A request is `awaiting` a quorum, or with an interim receipt the sites that have yet to search.
TRANSITIONS: dict[Stage, set[Stage]] = {
    "received": {"scheduled"},
    "scheduled": {"unlearning", "escalated", "scheduled"},
    "unlearning": {"auditing", "escalated", "scheduled", "awaiting"},
    "auditing": {"shipping", "escalated", "scheduled"},
    "shipping": {"deployed", "awaiting"},
    "awaiting": {"scheduled"},
    "escalated": {"scheduled", "failed"},
    "failed": {"scheduled"},
    "deployed": set(),
}


def now() -> datetime:
    return datetime.now(timezone.utc).replace(microsecond=0)


def deadline(due: date | None) -> datetime:
    """Of an erasure that is filed now: until then, a site that is away keeps its part."""
    if due is None:
        return now() + timedelta(days=14)
    return datetime.combine(max(due, date(1970, 1, 2)), time.min, timezone.utc) - timedelta(days=1)


class Recipe(Struct, frozen=True):
    warm_start_steps: int = 1000
    rounds: int = 30
    local_steps: int = 40
    learning_rate: float = 5e-3
    tilt: float = 0.5  # of a batch towards the rare classes, from 0 to 1
    codec: Codec = "int8"
    devices_per_round: int = 100
    quorum: float = 0.5
    roll_call_seconds: float = 5.0
    round_seconds: float = 600.0
    gradient_rounds: int = 0  # the most with which a run ends


class Config(Struct, frozen=True):
    fleet: Fleet
    secret: bytes
    network: str
    rare: list[int]
    recipe: Recipe
    embedded_broker: bool = False
    dropped_columns: dict[str, str] = {}  # and why
    data: str = ""  # the public data set that it was recognised as, or the file
    telling_columns: list[str] = []
    later_secrets: list[bytes] = []  # one for each of the fleet's handovers


class Credentials(Struct):
    """For the broker. Without an authority, members use passwords or nothing."""

    access: Access = Access()  # the coordinator's own
    authority: Authority | None = None
    broker_key: str = ""  # if the authority certifies the broker too
    broker_certificate: str = ""
    crl: str = ""
    revoked: list[int] = []  # the serial numbers in it
    expires: datetime | None = None  # of both certificates and the list


class BrokerSettings(Struct):
    """A broker, and how the fleet gets in."""

    url: str
    credentials: Credentials
    is_embedded: bool


class Move(Struct):
    """The fleet has changed its broker, and devices may still be at the old one."""

    old: BrokerSettings
    users: dict[str, str]  # the devices' logins there, for a way back
    started: datetime


class PendingCredentials(Struct):
    """What a device that has yet to move is given for the new broker."""

    user: str = ""
    password: str = ""
    tls_key: str = ""
    certificate: str = ""
    is_told: bool = False
    failure: str = ""  # in the device's words


class Schedule(Struct):
    seconds: int
    due: datetime
    note: str = ""  # what came of the last time


class Issued(Struct, frozen=True):
    """A device's certificate."""

    serial: int
    expires: datetime
    revoked: bool = False


class Invitation(Struct):
    keys: PublicKeys
    expires: datetime
    used: bool = False


class Vitals(Struct, frozen=True):
    """A device's health, by the coordinator's clock."""

    is_following: bool
    last_flow: datetime | None
    minutes_ahead: int
    free: int  # MiB
    rows: int  # distinct and labelled
    most_rows: int
    troubles: dict[str, datetime] = {}  # by kind of concern, since when


class Member(Struct):
    """A device. It outlives its keys, and its record outlives its removal."""

    name: str
    pseudonym: str
    invitation: Invitation
    canaries: list[Canary]  # not yet revealed; the last is in use
    state: Literal["invited", "active", "leaving", "removed"] = "invited"
    revoked: bool = False
    keys: PublicKeys | None = None
    peak_z: float = 0.0
    broker_user: str = ""
    tls_key: str = ""  # the public one
    certificate: str = ""  # the latest, for that key
    issued: list[Issued] = []
    # As of its latest hello:
    revision: int = 0
    counts: list[int] = []
    model: Version | None = None
    receipt_serial: int = 0
    last_seen: datetime | None = None
    release: str = ""
    hindrance: str = ""
    requests: list[int] = []
    speaks: int = 1  # the version of the protocol, in its latest hello
    paused: bool = False
    released_counts: list[int] = []  # its `counts` when a run was last released
    knows: list[str] = []  # of its flows: "addresses", "times"
    owes: list[int] = []  # erasures that it has not carried out, and so takes no part
    # The generation of its source when it last lost rows that it had taught, as with its folder.
    lost_rows_in: int | None = field(default=None, name="reimaged_in")
    taught: bytes = b""  # the mark of the rows from which it last taught
    offered: list[int] = []  # its `counts` when it last took part in a run, released or not
    sampled: int = 0  # as in its hello. A rolling sample changes, though its counts do not
    handovers: int = 0  # how many of the coordinator's it has followed
    pending: PendingCredentials | None = field(default=None, name="seat")
    group: str = ""
    vitals: Vitals | None = None
    compliance: Compliance = Compliance()
    cosigned: tuple[Version, bytes] | None = None  # a release, and its signature of that checkpoint
    alarm: str = ""  # why it would not cosign the latest

    @property
    def source(self) -> str:
        """Its present rows, as a lineage names them. Withdrawing rows starts a new source."""
        return device_source(self.pseudonym, self.canaries[-1].version)

    @property
    def needs_upgrade(self) -> bool:
        """Its agent speaks an older protocol, so it counts as offline."""
        is_awaited = self.keys and not self.revoked and (self.state != "removed" or self.model)
        return bool(is_awaited) and self.speaks < PROTOCOL

    def is_source(self, source: str) -> bool:
        """Of any generation."""
        return source.startswith(f"device/{self.pseudonym}/")


class MemberInBrief(Struct, gc=False):
    """The part of each `Member` that every removal reads. It decodes ten times as fast."""

    name: str
    pseudonym: str
    paused: bool = False
    group: str = ""
    keys: PublicKeys | None = None


class Installation(Struct, frozen=True):
    """One folder of a device. Re-imaging starts another, and wipes nothing of the last."""

    key: bytes
    wipe: Wipe = Wipe()
    statement: Signed | None = None  # the device's signature under `wipe`


def installations_key(name: str) -> str:
    return f"wipes/{name}"


def sources_of(members: list[Member]) -> list[str]:
    """Of every generation."""
    return [
        device_source(member.pseudonym, generation)
        for member in members
        for generation in range(member.canaries[-1].version + 1)
    ]


def device_source(pseudonym: str, generation: int) -> str:
    return f"device/{pseudonym}/{generation}"


def device_of_source(source: str) -> str | None:
    """Its pseudonym, if the source is a device."""
    return source.split("/")[1] if source.startswith("device/") else None


def own_source(generation: int) -> str:
    return f"own/{generation}"


def is_own_source(source: str) -> bool:
    return source.startswith("own/")


def class_source(index: int) -> str:
    return f"class/{index}"


class SignedRemoval(Struct, frozen=True):
    removal: Removal
    receipt: bytes


class Request(Struct):
    asked: DeletionRequest = field(name="demand")
    subjects: list[str]  # device names, or else as they were asked for
    sources: list[str]  # what must leave the lineage
    plan: list[str]  # the methods that are still to be tried
    strict: bool = False
    withdrawal: str = ""
    state: RequestState = "received"
    activity: str = ""  # what is being done, why it waits or why it failed
    progress: float = 0.0
    attempts: list[Attempt] = []
    removal: Removal | None = None  # from the moment that its model is committed
    receipt: bytes = b""
    serial: int = 0
    repeats: int = 0  # the request whose removal a restored backup had undone
    due: date | None = None
    erased: Erased | None = None  # what an erasure has found so far
    awaits_search: bool = False  # until the devices have been ordered, and have had their time
    method: str = "auto"  # that was asked for, and with which every new plan begins
    followed_by: int = 0  # the request that removes the same data exactly
    order: Selector | None = None  # of an erasure: what the devices search by
    awaited: list[str] = []  # the names of `erased.outstanding`
    # Of an erasure's earlier stages. `subjects` and `sources` are those of the one in hand.
    previous: SignedRemoval | None = None
    earlier_sources: list[str] = []
    were_shown: bool = True  # by their audits
    filed_by: str = ""  # a token, an account or a device; no receipt has it

    @property
    def number(self) -> int:
        return self.asked.number

    @property
    def ended(self) -> bool:
        """For now: the service has no work on it. One that is `awaiting` is still open."""
        return self.state in ("deployed", "failed", "awaiting")

    @property
    def awaits_sites(self) -> bool:
        return self.state == "awaiting" and bool(self.receipt)

    @property
    def latest(self) -> SignedRemoval | None:
        if self.removal and self.receipt:
            return SignedRemoval(self.removal, self.receipt)
        return self.previous

    def begin_stage(self) -> None:
        self.previous, self.removal, self.receipt, self.attempts = self.latest, None, b"", []
        self.earlier_sources = sorted({*self.earlier_sources, *self.sources})
        self.subjects, self.sources = [], []
        self.move("scheduled")

    @property
    def stage(self) -> Stage:
        """Folders, reports and devices know `shipping` as `auditing` with a committed removal."""
        return "shipping" if self.state == "auditing" and self.removal else self.state

    def move(self, stage: Stage, activity: str = "") -> None:
        if stage not in TRANSITIONS[self.stage]:
            raise ValueError(f"a request cannot go from {self.stage} to {stage}")
        self.state = "auditing" if stage == "shipping" else stage
        self.activity, self.progress = activity, 0.0


class Order(Struct, frozen=True):
    """An erasure, which stands for every device that it covers, now or in the future."""

    request: int
    selector: Selector
    devices: list[str]  # pseudonyms; none stands for all, and for the coordinator

    def covers(self, member: Member) -> bool:
        return not self.devices or member.pseudonym in self.devices


class Run(Struct):
    number: int
    rounds: int
    from_scratch: bool
    state: RunState = "queued"
    curve: list[float] = []  # validation macro-F1 after each round
    note: str = ""
    released: bool = False  # its model is committed, though perhaps not shipped yet
    hold: bool = False  # whatever the gate says
    switch_to: str = ""  # the name of another model

    @property
    def ended(self) -> bool:
        return self.state not in ("queued", "running")


class ModelSpec(Struct, frozen=True):
    """The kind of model that a switch leads to."""

    network: str
    graphs: Graphs
    recipe: Recipe


class Held(Struct, frozen=True):
    """A run whose model awaits the operator, as the ledger's saved draft."""

    run: int
    spec: ModelSpec | None = field(name="design")


class Notice(Struct, frozen=True):
    """Something odd that a run has shown. It says what was seen, not who is to blame."""

    kind: Literal["disagreement", "jump"]
    sites: list[str]
    classes: list[str]
    rows: int  # at stake
    text: str


class Release(Struct, frozen=True):
    """A model that was put in service. Only the latest one's weights are kept."""

    entry: ModelReleased
    cause: str
    released: datetime
    macro_f1: float
    false_alarms: float
    detected: float = 0.0  # of the attack flows, as an attack of any class
    recalls: dict[str, float] = {}
    rows: int | None = None  # distinct validation rows behind these figures; format 1 kept none


class LiveStatus(Struct, frozen=True):
    """What only the serving process knows."""

    online: list[str] = []
    dropped: dict[str, int] = {}
    clones: dict[str, list[str]] = {}  # the agents that claim one device's name
    outage: Outage | None = None
