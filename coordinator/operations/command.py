"""What a command is, and what its function may use."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Generic, TypeVar, cast, get_args, get_type_hints

from msgspec import Meta, Struct
from msgspec.structs import fields

from coordinator.operations.uploads import Upload
from coordinator.status.reports import RequestReport, RunReport
from coordinator.store.changes import Author
from coordinator.store.folder import Store
from coordinator.store.queries import Query
from coordinator.store.tokens import Role
from coordinator.unlearning.custom import Unlearn
from edge_sdk.common.background import Background
from edge_sdk.common.storage.files import is_locked
from protocol.errors import Unavailable, WrongState

T = TypeVar("T")
Work = TypeVar("Work", RunReport, RequestReport)
Asked = TypeVar("Asked", bound=Query)

PREFIX, KEY_HEADER = "/api/v1", "Idempotency-Key"  # of the HTTP API
LARGEST_PAGE = 1000
_POLL_SECONDS = 0.1

# These limits hold for what arrives over HTTP, since msgspec checks them as it decodes.
Word = Annotated[str, Meta(max_length=1024)]
Words = Annotated[list[Word], Meta(max_length=1000)]
Names = Annotated[list[Word], Meta(min_length=1, max_length=1000)]
Number = Annotated[int, Meta(ge=0, lt=2**53)]


@dataclass
class Context:
    """An open fleet, who is asking, and the way to the serving process, which may be another."""

    store: Store
    author: Author
    compute: str = "auto"
    methods: Mapping[str, Unlearn] = field(default_factory=dict)  # the caller's own
    service: Background | None = None  # if this process is the one that serves
    will_wait: bool = False  # for the work that the command queues

    @property
    def is_served(self) -> bool:
        return is_locked(self.store.folder)

    def require_service(self) -> None:
        if not self.is_served:
            raise Unavailable(f"nobody serves {self.store.folder}; start `rescind serve` first")

    def ask_devices(self, asked: Asked) -> Asked:
        """Leave a query for the serving process, and wait for its answer."""
        queries = self.store.queries
        queries.ask(asked)
        try:
            while query := queries.get(asked.token):
                if query.is_done:
                    return cast(Asked, query)
                self.await_service()
            raise WrongState("a new model came between; try again")
        finally:
            del queries[asked.token]

    def await_service(self) -> None:
        """Give it a moment to work."""
        if self.service:
            self.service.wait(0)
        if not self.is_served:
            raise Unavailable("the work is stored, but nobody serves; `rescind serve` will do it")
        time.sleep(_POLL_SECONDS)


@dataclass(frozen=True)
class Spec:
    """How a command is offered."""

    name: str  # in the change log and in the API's description
    route: str = ""  # such as "GET /status". Without one, it works only on the folder itself
    role: Role = "operator"  # the least that it takes
    logs: tuple[str, ...] | None = None  # for a change: the arguments that the log may keep
    download: tuple[str, str] | None = None  # for a file: its media type, and a name to save it by
    is_secret: bool = False  # its answer is not kept, so a script's repeat makes a new one
    for_groups: bool = False  # a token that is confined to groups may give it


class Command(Struct, Generic[T], frozen=True, forbid_unknown_fields=True):
    by_name: ClassVar[dict[str, type["Command[Any]"]]] = {}
    spec: ClassVar[Spec]

    def __init_subclass__(cls) -> None:
        if "spec" in vars(cls):
            Command.by_name[cls.spec.name] = cls

    def run(self, context: Context) -> T:
        raise NotImplementedError

    def within(self, shown: Store) -> "Command[T]":
        """As a confined token may give it: what it names must be in the store it is `shown`."""
        for name in (*getattr(self, "names", ()), *getattr(self, "devices", ())):
            shown.member(name)
        if (number := getattr(self, "request", None)) is not None:
            shown.request(number)
        return self

    @property
    def is_change(self) -> bool:
        return self.spec.logs is not None

    def details(self) -> dict[str, object]:
        """For the change log, which leaves out the arguments that were not given."""
        kept = {name: getattr(self, name) for name in self.spec.logs or ()}
        return {name: value for name, value in kept.items() if value and value != "auto"}

    @classmethod
    def returns(cls) -> Any:
        return get_type_hints(cls.run)["return"]

    @classmethod
    def takes_files(cls) -> bool:
        return any(Upload in (each.type, *get_args(each.type)) for each in fields(cls))


class Queued(Command[Work], frozen=True):
    """It leaves work for the serving process, and answers before that is done."""

    def follow(self, work: Work) -> Command[Work]:
        """The command that tells how far the work has got."""
        raise NotImplementedError

    def conclude(self, queued: Work, ended: Work) -> Work:
        """For whoever has waited. It raises if the work did not do what was asked."""
        raise NotImplementedError


class Page(Struct, Generic[T], frozen=True):
    items: list[T]
    total: int


class Listing(Command[Page[T]], frozen=True):
    offset: Number = 0
    limit: Annotated[int, Meta(ge=1, le=LARGEST_PAGE)] = 100

    def page_of(self, items: list[T]) -> Page[T]:
        return Page(items[self.offset : self.offset + self.limit], len(items))


Progress = Callable[[T], object] | None
