"""The coordinator's folder. One database holds all state, so that it commits and purges as one."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
from msgspec.structs import replace

from coordinator.store import alerts, ledger, log, queries, scores
from coordinator.store.changes import ChangeLog
from coordinator.store.migrations import MIGRATIONS
from coordinator.store.own_rows import OwnStore
from coordinator.store.policies import EVERYONE, Policies, device_scope, group_scope
from coordinator.store.records import (
    BrokerSettings,
    Config,
    Credentials,
    Held,
    Installation,
    LiveStatus,
    Member,
    MemberInBrief,
    ModelSpec,
    Move,
    Notice,
    Order,
    Recipe,
    Release,
    Request,
    Run,
    RunState,
    Schedule,
    own_source,
)
from coordinator.store.tokens import Tokens
from edge_sdk.common.storage import flow_origins
from edge_sdk.common.storage.database import Database, Key, Records
from edge_sdk.common.storage.files import write_atomically
from edge_sdk.common.storage.layout import KEY_FILE, MODEL_FILE, receipt_path
from protocol.crypto.keys import Identity, to_pem
from protocol.errors import NotFound
from protocol.model.manifest import Model
from protocol.receipts.checkpoints import origin_of
from protocol.receipts.log import Entry, Excerpt, leaf
from protocol.receipts.selector import Selector, opening
from protocol.settings import unerased

T = TypeVar("T")
Thresholds = dict[str, float | None]  # of an alert's score, by the digest of the weights

FORMAT = 4
DATABASE = "fleet.db"

_DOCUMENTS = ("meta", "members", "releases")
_WORK = ("requests", "runs")
_SCHEMA = ";".join(
    [
        *(f"CREATE TABLE {table} (key PRIMARY KEY, record BLOB)" for table in _DOCUMENTS),
        *(f"CREATE TABLE {t} (key PRIMARY KEY, unfinished INTEGER, record BLOB)" for t in _WORK),
        *(f"CREATE INDEX unfinished_{t} ON {t} (key) WHERE unfinished" for t in _WORK),
        log.SCHEMA,
        ledger.SCHEMA,
        scores.SCHEMA,
        queries.SCHEMA,
        flow_origins.SCHEMA,
        flow_origins.ADD_SINCE,
        alerts.SCHEMA,
    ]
)


_CONFINED = {
    **dict.fromkeys(("members", "alerts", "requests"), "key IN shown"),
    "scores": "site IN shown",
    **dict.fromkeys(("runs", "errands", "sheets", "earlier_sheets", "entries"), "0"),
    "meta": "key NOT IN ('notices', 'held', 'schedule', 'checks') AND key NOT GLOB 'change/*'",
}


class _UnexplainedReleases(Records[Release]):
    """A cause may name another group's request."""

    def _decode(self, rows: list[tuple[bytes]]) -> list[Release]:
        return [replace(each, cause="the fleet") for each in super()._decode(rows)]


class Work(Records[T]):
    """Records among which the unfinished are found without reading a year's history."""

    def __init__(
        self, database: Database, table: str, kind: type[T], is_unfinished: Callable[[T], bool]
    ) -> None:
        super().__init__(database, table, kind)
        self._is_unfinished = is_unfinished

    def __setitem__(self, key: Key, record: T) -> None:
        self._database.execute(
            f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?, ?)",
            *(key, self._is_unfinished(record), msgspec.msgpack.encode(record)),
        )

    def unfinished(self) -> list[T]:
        query = f"SELECT record FROM {self._table} WHERE unfinished ORDER BY key"
        return self._decode(self._database.execute(query))


class Stored(Generic[T]):
    """An attribute of a store that lives in its database, so that all processes see it."""

    def __init__(self, key: str, kind: Any, default: Callable[[], T]) -> None:
        self._key, self._kind, self._default = key, kind, default

    def __get__(self, store: "Store", _: object) -> T:
        found: T | None = Records(store.database, "meta", self._kind).get(self._key)
        return self._default() if found is None else found

    def __set__(self, store: "Store", value: T) -> None:
        if value is None:
            del Records(store.database, "meta", self._kind)[self._key]
        else:
            Records(store.database, "meta", self._kind)[self._key] = value


class Store:
    credentials = Stored("credentials", Credentials, Credentials)
    move = Stored[Move | None]("move", Move, type(None))
    schedule = Stored[Schedule | None]("schedule", Schedule, type(None))
    held = Stored[Held | None]("held", Held, type(None))
    orders = Stored("orders", list[Order], list[Order])  # the oldest first
    notices = Stored("notices", list[Notice], list[Notice])  # of the last run that reached the gate
    own_rows_offered = Stored("own rows offered", int, int)  # at the last run
    # None, unless the false-alarm budget is kept on the sites' rows.
    site_thresholds = Stored[Thresholds | None]("site thresholds", Thresholds, type(None))
    # Devices that stay, but whose counts had to leave the model. A run brings them back.
    left_out = Stored("left out", set[str], set[str])
    # Requests whose last receipt leaves something unsearched, so that they are not met.
    incomplete = Stored("incomplete", set[int], set[int])
    # A removal has left a network that needs a run to recover. Earlier formats stored 0 or 1.
    owes_training = Stored[bool]("owes training", int | bool, bool)
    policies = Stored("policies", Policies, Policies)
    policy_changes = Stored("policy changes", int, int)  # so that the service need not read them
    # By kind of concern and subject, the occasion that the operator has seen.
    acknowledged = Stored("acknowledged", dict[str, str], dict[str, str])
    # By site, where a run was clearly worse. It stands until that site has judged another.
    objections = Stored("objections", dict[str, str], dict[str, str])
    owes_rebuilding = Stored[bool]("owes rebuilding", int | bool, bool)

    def __init__(self, folder: Path, new: Config | None = None) -> None:
        if not new and not (folder / DATABASE).is_file():
            raise NotFound(f"{folder} is not a fleet folder; run `rescind init` or give --dir")
        self.folder = folder
        self.groups: Sequence[str] = ()  # if it shows no others
        self.database = database = Database(
            folder / DATABASE, FORMAT, _SCHEMA if new else None, MIGRATIONS
        )
        self.configs = Records(database, "meta", Config)
        if new:
            self.configs["config"] = new
            (folder / "receipts").mkdir()
        if self.configs.get("config") is None:
            database.close()
            raise database.damaged("it holds no fleet")
        self.founder = self._identity = Identity(self.config.secret)
        self.key = self.founder.public.signing  # from which all that it ever signs is verified
        self.members = Records(database, "members", Member)
        self.members_in_brief = Records(database, "members", MemberInBrief)
        self.installations = Records(database, "meta", list[Installation])
        self.requests = Work(database, "requests", Request, lambda r: r.state != "deployed")
        self.runs = Work(database, "runs", Run, lambda run: not run.ended)
        self.releases = Records(database, "releases", Release)
        self.own_rows = OwnStore(database)
        self.live_statuses = Records(database, "meta", LiveStatus)
        self.ledger = ledger.Ledger(database)
        self.log = log.Log(database)
        self.scores = scores.ScoreBook(database)
        self.queries = queries.Queries(database)
        self.origins = flow_origins.FlowOrigins(database)  # of its own rows
        self.alerts = alerts.AlertBook(database)
        self.changes = ChangeLog(database)
        self.tokens = Tokens(database)
        self._counters = Records(database, "meta", int)
        self._budgets = Records(database, "meta", float)
        self._files = Records(database, "meta", bytes)
        self._model: tuple[int, Model] | None = None  # with the number of the next release

    def for_reading(self) -> "Store":
        """Its transactions take no lock for writing, so no viewer keeps the service waiting."""
        self.database.execute("PRAGMA query_only = ON")
        self.database.read_only = True
        return self

    def confined_to(self, groups: Sequence[str]) -> "Store":
        """For reading, as if the fleet had no other devices.

        Views hide the tables, so no query can overlook the rule. Nothing may be signed from it.
        """
        members = [each for each in self.members_in_brief.values() if each.group in groups]
        pseudonyms, execute = {each.pseudonym for each in members}, self.database.execute
        requests = [
            request.number
            for request in self.requests.values()
            if request.asked.subjects and pseudonyms.issuperset(request.asked.subjects)
        ]
        shown = [*(each.name for each in members), *requests]
        execute("CREATE TEMP TABLE shown (key PRIMARY KEY)")
        for key in shown:
            execute("INSERT INTO temp.shown VALUES (?)", key)
        for table, condition in _CONFINED.items():
            execute(f"CREATE TEMP VIEW {table} AS SELECT * FROM main.{table} WHERE {condition}")
        self.groups, self.releases = (
            groups,
            _UnexplainedReleases(self.database, "releases", Release),
        )
        return self.for_reading()

    @contextmanager
    def editing_policies(self) -> Iterator[Policies]:
        with self.database.transaction():
            yield (policies := self.policies)
            policies.by_scope = {
                s: p for s, p in policies.by_scope.items() if p.limits or p.silences
            }
            self.policies, self.policy_changes = policies, self.policy_changes + 1

    @property
    def config(self) -> Config:
        """Another process may have changed its broker, its keys or its model."""
        return self.configs["config"]

    @config.setter
    def config(self, config: Config) -> None:
        self.configs["config"] = config

    @property
    def identity(self) -> Identity:
        """The one that signs now."""
        for secret in self.config.later_secrets[len(self._identity.handovers) :]:
            self._identity = Identity(secret, self._identity)
        return self._identity

    @property
    def broker_settings(self) -> BrokerSettings:
        return BrokerSettings(
            self.config.fleet.broker, self.credentials, self.config.embedded_broker
        )

    @broker_settings.setter
    def broker_settings(self, settings: BrokerSettings) -> None:
        fleet = replace(self.config.fleet, broker=settings.url)
        self.config = replace(self.config, fleet=fleet, embedded_broker=settings.is_embedded)
        self.credentials = settings.credentials

    @property
    def brokers(self) -> list[BrokerSettings]:
        """The fleet's broker, and during a move the old one."""
        return [self.broker_settings, move.old] if (move := self.move) else [self.broker_settings]

    @property
    def alarm_budget(self) -> float | None:
        """The percentage of benign flows that may raise an alert."""
        return self._budgets.get("false alarms") or None

    @alarm_budget.setter
    def alarm_budget(self, percent: float | None) -> None:
        self._budgets["false alarms"] = float(percent or 0)

    @property
    def own_source(self) -> str:
        """The coordinator's present rows, as a lineage names them."""
        return own_source(self.own_rows.generation)

    @property
    def network(self) -> str:
        """The name of the model."""
        return self.model.description.network

    @property
    def recipe(self) -> Recipe:
        return self.config.recipe

    def adopt(self, spec: ModelSpec) -> None:
        self.config = replace(self.config, network=spec.network, recipe=spec.recipe)

    def end_hold(self, state: RunState, note: str) -> None:
        """The held model is deleted, if there is one."""
        with self.database.transaction():
            if held := self.held:
                with self.runs.edit(held.run) as run:
                    run.state, run.note = state, note
                self.held = None
                del self.scores[scores.HELD]
                self.ledger.discard_draft()

    def order_of(self, request: Request) -> Selector | None:
        """A request that a restore has made from a receipt searches by that one's opening."""
        stated = request.asked.order
        return request.order or (stated and stated.opened(opening(self.config.secret, stated.salt)))

    def add_order(self, request: Request) -> None:
        """Once for each selector, however often its removal is repeated."""
        orders, selector = self.orders, self.order_of(request)
        if selector and all(order.selector.id != selector.id for order in orders):
            self.orders = [*orders, Order(request.number, selector, request.asked.subjects)]
            with self.editing_policies() as policies:
                for scope in self._scopes_within(request.asked.subjects, policies):
                    policy = policies.by_scope[scope]
                    policy.silences = unerased(policy.silences, selector)

    def _scopes_within(self, pseudonyms: list[str], policies: Policies) -> list[str]:
        """Those that concern no other devices. Naming none names all."""
        others = [m for m in self.members_in_brief.values() if m.pseudonym not in pseudonyms]
        shared = {
            EVERYONE,
            *(s for m in others for s in (group_scope(m.group), device_scope(m.name))),
        }
        return [scope for scope in policies.by_scope if not pseudonyms or scope not in shared]

    @property
    def release(self) -> Release:
        return self.releases[self.releases.next_number() - 1]

    @property
    def model(self) -> Model:
        """The model in service."""
        number = self.releases.next_number()
        if self._model is None or self._model[0] != number:
            self._model = number, Model.from_bytes(self._files["model"], self.key)
        return self._model[1]

    def put_in_service(self, model: Model, release: Release) -> None:
        with self.database.transaction():
            self._files["model"] = model.to_bytes()
            self.releases[self.releases.next_number()] = release
            self.log.append(release.entry)
            del self.scores[scores.LATEST]
            self.queries.drop_answers()
        self._model = None

    def member(self, name: str) -> Member:
        member = self.members.get(name)
        if member is None:
            raise NotFound(f"there is no device {name!r}; `rescind devices` lists them")
        return member

    def request(self, number: int) -> Request:
        request = self.requests.get(number) if 0 < number < 2**63 else None
        if request is None:
            raise NotFound(f"there is no request {number}; `rescind requests` lists them")
        return request

    def label_of(self, request: Request) -> int | None:
        """The index of the class that it is about, if it is about one."""
        is_class = request.asked.scope == "class"
        return self.model.classes.names.index(request.subjects[0]) if is_class else None

    def excluded_classes(self) -> list[int]:
        """Forgotten, or under a request to be."""
        classes = self.model.classes
        asked = {r.subjects[0] for r in self.requests.unfinished() if r.asked.scope == "class"}
        return classes.masking(classes.names.index(name) for name in asked).masked

    def waiting_requests(self) -> list[Request]:
        return [request for request in self.requests.unfinished() if not request.ended]

    def next_serial(self) -> int:
        """Of a receipt. Taken from the clock, so that it still grows after a restore."""
        serial = max(int(time.time()), (self._counters.get("serial") or 0) + 1)
        self._counters["serial"] = serial
        return serial

    def prove(self, entries: Iterable[Entry]) -> Excerpt:
        leaves = self.log.leaves()
        origin = origin_of(self.config.fleet.id, self.release.entry.version.epoch)
        return Excerpt.prove(self.identity, origin, leaves, map(leaves.index, map(leaf, entries)))

    def write_files(self) -> None:
        """Bring the files that people hand on into line with the database."""
        with self.database.transaction():  # one writer at a time
            write_atomically(self.folder / KEY_FILE, to_pem(self.key))
            write_atomically(self.folder / MODEL_FILE, self._files["model"])
        for request in self.requests.values():
            self.receipt_file(request)

    def receipt_file(self, request: Request) -> Path | None:
        """Of its latest. Whoever first needs it writes it, if it may, so no report lacks it."""
        if not (latest := request.latest):
            return None
        path, stage = receipt_path(self.folder, request.number), latest.removal.stage
        is_there = path.exists() and (stage == 1 or path.read_bytes() == latest.receipt)
        if not (is_there or self.database.read_only):
            with self.database.transaction():  # one writer at a time
                latest = self.requests[request.number].latest or latest
                path.parent.mkdir(exist_ok=True)
                if not latest.removal.is_final:
                    interim = f"{path.stem}-interim-{latest.removal.stage}"
                    write_atomically(path.with_stem(interim), latest.receipt)
                write_atomically(path, latest.receipt)
        return path
