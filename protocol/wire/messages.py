"""Every message. Receivers ignore unknown fields."""

from datetime import datetime
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from protocol.crypto.keys import Bytes32, PublicKeys, Signed, sha256
from protocol.model.manifest import Version
from protocol.receipts.inputs import Listing
from protocol.receipts.log import ModelReleased
from protocol.receipts.selector import Selector
from protocol.transport.broker import Access

PROTOCOL = 3  # an agent that speaks an older one is not served
MAX_CLASSES = 1024
MOST_ALERT_COUNTS = 2000
MOST_MARKS = 8
LOW_DISK, STARVED_SECONDS = 256, 3600  # MiB that are free, and seconds without a flow
CHECK_IN_SECONDS = 900  # the longest that a running device stays silent

Count = Annotated[int, Meta(ge=0, le=2**40)]
ClassCounts = Annotated[list[Count], Meta(max_length=MAX_CLASSES)]
ShortText = Annotated[str, Meta(max_length=500)]
# Random, and new whenever a device's rows grow. A folder that is put back from a copy lacks some.
Mark = Annotated[bytes, Meta(max_length=8)]
Release = Annotated[str, Meta(max_length=40)]  # of Rescind


class AlertCount(NamedTuple):
    hour: Count  # since 1970
    label: ShortText
    alerts: Count


class Health(Struct, frozen=True, array_like=True):
    time: Count  # by its own clock
    is_following: bool  # a sensor's log
    idle: Count | None  # seconds since it last read a flow, if it ever has
    free: Count  # MiB on its disk
    rows: Count  # distinct and labelled
    most_rows: Count


class SilenceOrder(Struct, frozen=True, rename={"label": "class"}):
    id: str
    address: str  # or a range, at either end of a flow
    port: int | None = None  # of the destination
    label: str | None = None
    until: datetime | None = None


class LabelOrder(Struct, frozen=True):
    number: int
    id: str  # of a finding or a flow
    label: str
    share: bool = False


class Orders(Struct, frozen=True, omit_defaults=True):
    """All that the operator wants of one device. It replaces what was wanted before."""

    limits: dict[str, int] = {}
    silences: list[SilenceOrder] = []
    labels: list[LabelOrder] = []

    @property
    def digest(self) -> bytes:
        return sha256(msgspec.msgpack.encode(self))[:8] if self != Orders() else b""


class Compliance(Struct, frozen=True, omit_defaults=True):
    """What a device has made of its latest orders."""

    digest: Annotated[bytes, Meta(max_length=8)] = b""
    is_refused: bool = False
    failures: Annotated[
        dict[ShortText, ShortText], Meta(max_length=100)
    ] = {}  # of labels, by number


class Witnessed(Struct, frozen=True, array_like=True):
    """How far a device has followed the log."""

    version: Version  # of the latest release that it was shown
    epoch: Count  # and the size of the latest checkpoint that it believes
    size: Count
    cosignature: Annotated[bytes, Meta(max_length=72)] = b""  # unless a check has failed
    alarm: ShortText = ""


class Listed(Struct, frozen=True, array_like=True):
    listing: Listing
    index: Count
    size: Count
    proof: list[Bytes32]


class ReleaseProof(Struct, frozen=True, array_like=True):
    """That a release ends a log which has only grown, and what it says of one device."""

    release: ModelReleased
    size: Count
    inclusion: list[Bytes32]  # which gives the root
    signature: bytes  # of the checkpoint
    old_size: Count  # as in the hello
    consistency: list[Bytes32]
    listed: Listed | None


class _Message(Struct, frozen=True, tag=str.lower, tag_field="t", omit_defaults=True):
    pass


class Join(_Message, frozen=True):
    keys: PublicKeys
    tls_key: ShortText = ""  # the public one, to be certified


class Admission(_Message, frozen=True):
    """The answer to `Join`. An empty refusal admits the device."""

    refusal: ShortText = ""
    certificate: str = ""


class Ping(_Message, frozen=True):
    """Asks for a `Hello`."""


class Echo(_Message, frozen=True):
    """Fills a packet and is sent back, to find a broker that drops large ones."""

    number: Count
    data: bytes
    is_answer: bool = False

    @classmethod
    def large(cls, number: int) -> "Echo":
        return cls(number, bytes(94_900))


class Hello(_Message, frozen=True):
    """A device's whole state, repeated until a `Standing` acknowledges its revision."""

    revision: Count
    counts: ClassCounts
    model: Version | None = None
    parts: Annotated[list[ShortText], Meta(max_length=8)] = []
    withdrawals: Annotated[list[Signed], Meta(max_length=16)] = []
    receipt: Count = 0  # the highest serial among the receipts that it holds
    certificate: int = 0  # the serial number of its own
    agent: Annotated[str, Meta(max_length=100)] = ""  # differs between processes and machines
    release: Release = ""
    hindrance: ShortText = ""  # why it takes no training for now
    wipe: Signed | None = None  # what it has deleted, until a `Standing` has noted that
    speaks: Count = 1  # its `PROTOCOL`
    knows: Annotated[list[ShortText], Meta(max_length=8)] = []  # "addresses", "times"
    handovers: Count = 0  # how many of the coordinator's it has followed
    broker: Annotated[bytes, Meta(max_length=8)] = b""  # a digest; none while it tries another
    tls_key: ShortText = ""  # a public one, to be certified for the broker that it should move to
    move_failure: ShortText = ""
    alerts: Annotated[list[AlertCount], Meta(max_length=MOST_ALERT_COUNTS)] | None = None  # if new
    marks: Annotated[list[Mark], Meta(max_length=MOST_MARKS)] = []  # its folder's latest
    sampled: Count = 0  # how often its rolling sample has taken new flows
    health: Health | None = None
    compliance: Compliance = Compliance()
    is_probe: bool = False  # from `doctor`, where no agent runs
    witnessed: Witnessed | None = None


class Relocation(Struct, frozen=True, omit_defaults=True):
    """The order to use another broker."""

    broker: str
    access: Access  # without a key, and without a certificate until the device has sent its key
    is_certified: bool = False


class Outcome(Struct, frozen=True, omit_defaults=True):
    """How a request that concerns the device stands."""

    request: int
    state: str
    withdrawal: str = ""
    note: str = ""
    serial: int = 0
    receipt: bytes = b""
    wipe: bool = False  # the order to wipe the withdrawal's rows, ahead of the receipt


class Standing(_Message, frozen=True):
    revision: Count
    removed: bool = False  # the order to wipe all rows and the model
    outcomes: list[Outcome] = []
    certificate: str = ""  # a renewed one
    release: Release = ""
    time: int = 0
    noted: bytes = b""  # acknowledges the hello's `wipe`
    erase: list[Selector] = []  # orders that its `wipe` does not answer yet
    move: Relocation | None = None
    orders: Orders | None = None  # unless its hello has their digest
    proof: ReleaseProof | None = None  # of a new release, where no `Deploy` brings it


class Deploy(_Message, frozen=True):
    """A model, less the parts that the device said it holds. It orders older models wiped."""

    manifest: Signed
    parts: list[bytes]
    proof: ReleaseProof | None = None  # unless the device has seen this release


class Task(_Message, frozen=True):
    id: int
    model: Version
    seed: Count
    step: msgspec.Raw  # decoded apart, so that an unknown step can be refused in words
    excluded: list[int] = []  # classes under a deletion request
    erased: str = ""  # the id of the latest order, which it must have carried out


class Poke(_Message, frozen=True):
    """Asks after a task that has not been answered."""

    task: int


class Missed(_Message, frozen=True):
    task: int


class Result(_Message, frozen=True):
    task: int
    reply: msgspec.Raw
    mark: Mark = b""  # of the rows that it has taught from, if it has


RefusalReason = Literal["unsupported", "other model", "no rows", "hindered", "failed"]


class Refusal(_Message, frozen=True):
    task: int
    reason: RefusalReason
    detail: ShortText = ""


class Chunk(_Message, frozen=True):
    """A piece of a message that is too large for one packet."""

    digest: Bytes32
    size: Count
    index: Count
    data: bytes


class Want(_Message, frozen=True):
    digest: Bytes32
    indices: Annotated[list[Count], Meta(max_length=256)]


Message = (
    Join
    | Admission
    | Ping
    | Echo
    | Hello
    | Standing
    | Deploy
    | Task
    | Poke
    | Missed
    | Result
    | Refusal
)
