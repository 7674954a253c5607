"""What each call takes. A field has the name of the argument that it becomes."""

from typing import Annotated, Generic, Literal, TypeVar, get_args

from msgspec import Meta, Struct
from msgspec.structs import fields

from coordinator.http.uploads import Upload
from edge_sdk.common.readers.admission import Added
from protocol.errors import InvalidInput

T = TypeVar("T")

LARGEST_PAGE = 1000
Word = Annotated[str, Meta(max_length=1024)]
Words = Annotated[list[Word], Meta(max_length=1000)]
Names = Annotated[list[Word], Meta(min_length=1, max_length=1000)]
Number = Annotated[int, Meta(ge=0, lt=2**53)]


class Body(Struct, frozen=True, forbid_unknown_fields=True):
    """No arguments."""

    @classmethod
    def uploads(cls) -> list[str]:
        """The fields that hold files."""
        return [f.name for f in fields(cls) if Upload in (f.type, *get_args(f.type))]


class Paging(Body, frozen=True):
    offset: Number = 0
    limit: Annotated[int, Meta(ge=1, le=LARGEST_PAGE)] = 100


class OfRun(Body, frozen=True):
    run: Number


class OfRequest(Body, frozen=True):
    request: Number


class Devices(Body, frozen=True):
    names: Names


class Enroll(Devices, frozen=True):
    replace: bool = False
    broker_user: Word = ""
    broker_password: Word = ""


class Train(Body, frozen=True):
    rounds: Number | None = None
    from_scratch: bool = False
    hold: bool = False


class Switch(Body, frozen=True):
    model: Word
    rounds: Number | None = None
    hold: bool = False

    def __post_init__(self) -> None:
        if ":" in self.model:  # or a token could run any code that the server can import
            raise InvalidInput("a model of your own is imported, so switch to it on the server")


class FalseAlarms(Body, frozen=True):
    percent: float | None
    from_sites: bool = False


class Schedule(Body, frozen=True):
    every: Word | None


class MoveBroker(Body, frozen=True):
    broker: Word
    broker_ca: Upload | Literal["system"] | None = None  # never a path, which is the server's
    broker_user: Word = ""
    broker_password: Word = ""
    logins: dict[Word, tuple[Word, Word]] | None = None
    allow_plain_tcp: bool = False


class AddClass(Body, frozen=True):
    name: Word
    benign: bool = False


class AddRows(Body, frozen=True):
    source: Upload
    label: Word | None = None
    alerts: Annotated[list[Upload], Meta(max_length=64)] = []
    skip_bad_rows: bool = False
    again: bool = False
    time_zone: Word | None = None
    dates: Word | None = None


class Blame(Body, frozen=True):
    flows: Upload
    should_be: Word | None = None


class Trial(Body, frozen=True):
    devices: Words = []
    label: Word | None = None
    addresses: Words = []
    since: Word | None = None
    until: Word | None = None
    time_zone: Word | None = None
    flows: Upload | None = None
    method: Word = "auto"


class Deletion(Body, frozen=True, kw_only=True):
    reference: Word = ""
    due: Word | None = None
    dry_run: bool = False


class Forget(Deletion, frozen=True):
    devices: Words = []
    label: Word | None = None
    method: Word = "auto"
    compromised: bool = False
    strict: bool = False


class Erase(Deletion, frozen=True):
    addresses: Words = []
    since: Word | None = None
    until: Word | None = None
    devices: Words = []
    keep_out: bool = False
    time_zone: Word | None = None
    method: Word = "auto"
    strict: bool = False


class RemoveRows(Deletion, frozen=True):
    source: Upload


class Export(OfRequest, frozen=True):
    with_model: bool = False


class Close(OfRequest, frozen=True):
    devices: Words = []


class Retry(OfRequest, frozen=True):
    method: Word = "auto"
    reference: Word = ""


class Page(Struct, Generic[T], frozen=True):
    items: list[T]
    total: int


class AddedRows(Struct, frozen=True):
    added: Added
    bad_rows: list[str]  # the first few
