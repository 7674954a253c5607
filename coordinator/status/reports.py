"""What the coordinator tells its operator. Nothing here holds a secret."""

from collections import Counter
from datetime import date, datetime, timedelta, timezone

from msgspec import Struct
from msgspec.structs import replace

from coordinator.audit import kept
from coordinator.fleet import enrolment, moving
from coordinator.fleet.wipes import Wipes
from coordinator.models import family_of
from coordinator.requests import erasure
from coordinator.status import site_reports
from coordinator.status.site_reports import EvaluationReport, SiteReport
from coordinator.store.folder import Store
from coordinator.store.own_rows import CHECKS, PARTS
from coordinator.store.records import LiveStatus, Member, Notice, Release, Request, Run, Vitals, now
from coordinator.unlearning import subtract
from coordinator.wording import OLD_AGENT, moment
from edge_sdk.common.storage.files import is_locked
from protocol.crypto.keys import key_id
from protocol.receipts.selector import Found
from protocol.receipts.statement import Attempt, Removal
from protocol.transport.link import Outage

_LATE = timedelta(hours=1)  # four check-ins
_SOON = timedelta(days=7)
_ALERT_HOURS = 48


class DeviceReport(Struct, frozen=True):
    name: str
    pseudonym: str
    state: str
    revoked: bool
    online: bool
    rows: int
    model: str | None
    up_to_date: bool  # if not, it has yet to confirm a model or a wipe order
    last_seen: datetime | None
    late: bool  # active, but silent for over an hour
    hindrance: str  # why it sits training out, in its own words
    release: str
    awaited: str = ""  # what it has yet to confirm, in words
    paused: bool = False
    group: str = ""
    vitals: Vitals | None = None  # as of its last hello
    orders: str = ""  # "applied", "waiting" or "refused", if it has any
    ticket_until: datetime | None = None  # while it has yet to join with one
    alarm: str = ""  # why it would not cosign the latest release


class SearchReport(Struct, frozen=True):
    """What an erasure would find at one site."""

    name: str
    found: Found | None  # None if it could not be asked
    why_not: str = ""


class RequestReport(Struct, frozen=True):
    number: int
    scope: str
    subjects: list[str]
    received: datetime
    state: str
    activity: str
    progress: float
    plan: list[str]  # the methods that are still to be tried
    escalations: list[Attempt]
    removal: Removal | None
    receipt: str | None
    repeats: int  # after a restore, the request that it makes good again; else 0
    revoked: list[str] = []  # the subjects that no order to wipe can reach
    sites: list[SiteReport] = []  # what each lost by it, for as long as that site stays
    reference: str = ""
    due: date | None = None
    flows: str = ""  # which an erasure is about, in words
    outstanding: list[str] = []  # the devices that have yet to search
    followed_by: int = 0  # the request that removes the same data exactly
    warnings: list[str] = []  # as it is filed
    sites_named: list[str] = []  # by an erasure; none stands for all
    filed_by: str = ""
    # Of a dry run:
    searches: list[SearchReport] = []
    rows: int = 0  # that would go, as far as the coordinator knows
    away: list[str] = []  # devices that it concerns, and that are not online

    @property
    def is_under_way(self) -> bool:
        """One that is `awaiting` is open, but may stay so for days."""
        return self.state not in ("awaiting", "deployed", "failed")


class RunReport(Struct, frozen=True):
    number: int
    state: str
    rounds: int
    curve: list[float]  # of zeros, if the coordinator has no validation row
    note: str
    warnings: list[str] = []  # as it is queued

    @property
    def is_under_way(self) -> bool:
        return self.state in ("queued", "running")


class ModelReport(Struct, frozen=True):
    version: str
    digest: str
    cause: str
    released: datetime
    macro_f1: float
    false_alarms: float
    detected: float  # of the attack flows, as an attack of any class
    recalls: dict[str, float]
    validation_rows: int | None = None  # distinct ones behind these figures, if that was recorded
    warnings: list[str] = []  # of the command that released it

    @property
    def is_validated(self) -> bool:
        return self.validation_rows != 0


class ClassReport(Struct, frozen=True):
    name: str
    benign: bool
    forgotten: bool
    own_rows: int
    device_rows: int
    recall: float | None


class ScheduleReport(Struct, frozen=True):
    every_seconds: int
    due: datetime
    note: str  # what came of its last turn

    def in_words(self) -> str:
        period = str(timedelta(seconds=self.every_seconds)).removesuffix(", 0:00:00")
        last_turn = f". Last turn: {self.note}" if self.note else ""
        return f"Training is scheduled every {period}, next at {moment(self.due)}{last_turn}"


class MoveReport(Struct, frozen=True):
    broker: str
    old: str | None  # while it is still served
    waiting: dict[str, str]  # the devices that have not moved, each with the reason if it is known


class KeyReport(Struct, frozen=True):
    key: str  # the id of the one that signs now
    handovers: int
    waiting: list[str]  # the devices that still trust an earlier one


class AlertReport(Struct, frozen=True):
    site: str
    hour: datetime
    label: str
    alerts: int


class Concern(Struct, frozen=True):
    """Something that needs the operator's attention."""

    kind: str
    subject: str = ""  # a device's name or a request's number, unless it is about the fleet
    detail: str = ""
    occasion: str = ""  # differs when it comes up anew

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.subject}"


class FleetReport(Struct, frozen=True):
    fleet: str
    broker: str
    serving: bool
    model: ModelReport
    classes: list[str]
    benign_classes: list[str]
    forgotten_classes: list[str]
    features: list[str]
    data: str
    dropped_columns: dict[str, str]
    telling_columns: list[str]  # each alone tells attacks from benign flows
    rare_classes: list[str]
    false_alarm_budget: float | None
    devices: int
    online: int
    unconfirmed: list[str]
    open_requests: list[int]
    unmet_requests: list[int]
    training: RunReport | None
    dropped_messages: dict[str, int]
    late: dict[str, datetime]  # since when
    waiting_since: dict[int, datetime]  # of the open and the unmet requests
    hindered: dict[str, str]
    twins: dict[str, list[str]]  # the agents that claim one device's name
    outage: Outage | None
    retraining_advice: str  # empty while quick removals can be relied on
    network: str = ""  # the name of the model
    model_advice: str = ""
    held: RunReport | None = None
    evaluation: EvaluationReport | None = None
    old_agents: list[str] = []  # they detect, but count as offline until they are upgraded
    not_in_model: list[str] = []  # active devices that hold rows, once any has taught it
    paused: list[str] = []
    warnings: list[Notice] = []
    due: dict[int, date] = {}  # of requests that are open or unmet, or that a device still owes
    due_soon: list[int] = []  # within a week, or overdue
    schedule: ScheduleReport | None = None
    move: MoveReport | None = None
    key: KeyReport | None = None
    budget_from_sites: bool = False
    budget_is_unkept: bool = False  # the model in service has no threshold, for want of rows
    incomplete_requests: list[int] = []  # final, but some flows could not be searched
    kept_attacks: int = 0
    kept_attacks_missed: int = 0
    concerns: list[Concern] = []
    acknowledged: list[Concern] = []


def devices(store: Store) -> list[DeviceReport]:
    online, overdue = set(_live_status(store).online), now() - _LATE
    members, wipes, policies = store.members.values(), Wipes(store), store.policies
    return [
        DeviceReport(
            name=member.name,
            pseudonym=member.pseudonym,
            state=member.state,
            revoked=member.revoked,
            online=member.name in online
            and bool(member.keys)
            and not (member.revoked or member.state == "removed"),
            rows=sum(member.counts),
            model=str(member.model) if member.model else None,
            up_to_date=not awaited,
            last_seen=member.last_seen,
            late=member.state == "active"
            and not member.revoked
            and (member.last_seen or overdue) < overdue,
            hindrance=member.hindrance,
            release=member.release,
            awaited=awaited,
            paused=member.paused and member.state == "active",
            group=member.group,
            alarm=member.alarm,
            vitals=member.vitals,
            orders=policies.standing_of(member),
            ticket_until=None if member.keys or member.revoked else member.invitation.expires,
        )
        for member, awaited in zip(members, map(wipes.awaited, members), strict=True)
    ]


def request(store: Store, record: Request, *, with_sites: bool = True) -> RequestReport:
    members = map(store.members.get, record.subjects if record.asked.of_devices else [])
    removal = latest.removal if (latest := record.latest) else None
    return RequestReport(
        number=record.number,
        scope=record.asked.scope,
        subjects=record.subjects,
        received=record.asked.received,
        state=record.state,
        activity="it waits for other work"
        if store.groups and "for request" in record.activity
        else record.activity,
        progress=record.progress,
        plan=[] if record.removal else record.plan,
        escalations=record.attempts,
        removal=removal,
        receipt=str(store.receipt_file(record)) if removal else None,
        repeats=record.repeats,
        revoked=[member.name for member in members if member and member.revoked],
        sites=site_reports.at_release(store, removal.after.version)
        if removal and with_sites
        else [],
        reference=record.asked.reference,
        due=record.due,
        flows=record.asked.selector.describe() if record.asked.selector else "",
        outstanding=erasure.outstanding(store, record),
        followed_by=record.followed_by,
        sites_named=_names_of(store, record.asked.subjects) if record.asked.order else [],
        filed_by=record.filed_by,
    )


def _names_of(store: Store, pseudonyms: list[str]) -> list[str]:
    members = store.members_in_brief.values() if pseudonyms else []
    return [member.name for member in members if member.pseudonym in pseudonyms]


def hold_warning(store: Store, cause: str = "this") -> list[str]:
    if not (held := store.held):
        return []
    return [f"WARNING: {cause} deletes the held model of run {held.run}."]


def preview(store: Store, record: Request) -> RequestReport:
    """Of a request that has only just been received."""
    asked, online, members = record.asked, set(_live_status(store).online), store.members.values()
    if (label := store.label_of(record)) is not None:
        concerned = [member for member in members if any(member.counts[label : label + 1])]
        about = classes(store)[label]
        rows = about.own_rows + about.device_rows
    elif asked.order:
        concerned, rows = erasure.covered(store, asked.subjects), 0
    else:
        concerned = [member for member in members if member.name in record.subjects]
        rows = sum(sum(member.counts) for member in concerned)
    away = [member.name for member in concerned if member.name not in online]
    cause = "if any flow is found, this" if asked.order else "this"
    warnings = _duplicates(store, record) + hold_warning(store, cause)
    return replace(request(store, record), rows=rows, away=away, warnings=warnings)


def _duplicates(store: Store, record: Request) -> list[str]:
    if not (record.awaits_search and (order := record.order)):
        return []
    alike = (
        earlier
        for earlier in store.requests.values()
        if earlier.number < record.number and earlier.order and earlier.order.is_like(order)
        if not earlier.asked.subjects or set(earlier.asked.subjects) == set(record.asked.subjects)
    )
    return [
        f"WARNING: request {each.number} of {each.asked.received:%Y-%m-%d} has asked for these "
        f"flows already, and is {each.state}."
        for each in list(alike)[-1:]
    ]


def searches(store: Store, members: list[Member], found: dict[str, Found]) -> list[SearchReport]:
    def why_not(member: Member) -> str:
        if member.revoked or member.needs_upgrade:
            return "it is revoked" if member.revoked else OLD_AGENT
        return "it is offline" if is_locked(store.folder) else "nobody serves"

    return [
        SearchReport(m.name, found.get(m.name), "" if m.name in found else why_not(m))
        for m in members
    ]


def run(record: Run) -> RunReport:
    return RunReport(record.number, record.state, record.rounds, record.curve, record.note)


def model(release: Release) -> ModelReport:
    figures = (round(x, 2) for x in (release.macro_f1, release.false_alarms, release.detected))
    about = str(release.entry.version), release.entry.digest, release.cause, release.released
    f1, alarms, detected = figures
    return ModelReport(*about, f1, alarms, detected, release.recalls, release.rows)


def classes(store: Store) -> list[ClassReport]:
    known, recalls = store.model.classes, store.release.recalls
    own, on_devices = Counter[int](), Counter[int]()
    for rows in (store.own_rows[part] for part in PARTS):
        for label, copies in zip(rows.labels, rows.copies, strict=True):
            own[label] += copies
    for member in store.members.values():
        on_devices.update(dict(enumerate(member.counts)))
    return [
        ClassReport(
            name, i in known.benign, i in known.masked, own[i], on_devices[i], recalls.get(name)
        )
        for i, name in enumerate(known.names)
    ]


def fleet(store: Store, members: list[DeviceReport], evaluation: EvaluationReport) -> FleetReport:
    """Without its concerns, which `concerns.status` derives from it."""
    classes, requests = store.model.classes, store.requests.unfinished()
    runs, schema, live = store.runs, store.model.encoder.schema, _live_status(store)
    latest = next(iter(runs.unfinished()), runs.get(runs.next_number() - 1))
    everyone = store.members.values()
    active = [member for member in everyone if member.state == "active"]
    lineage, holders = store.ledger.lineage, [member for member in active if any(member.counts)]
    outside = [member.name for member in holders if member.source not in lineage]
    owed = map(store.requests.get, {number for member in active for number in member.owes})
    due = {record.number: record.due for record in (*requests, *owed) if record and record.due}
    caught = kept.caught(store.own_rows[CHECKS], store.model)
    return FleetReport(
        fleet=store.config.fleet.id,
        broker=store.config.fleet.broker,
        serving=is_locked(store.folder),
        model=model(store.release),
        classes=[classes.names[index] for index in classes.live],
        benign_classes=[classes.names[index] for index in classes.benign],
        forgotten_classes=[classes.names[index] for index in classes.masked],
        features=[*schema.numeric, *schema.categorical] or [f"x{tuple(schema.shape)}"],
        data=store.config.data,
        dropped_columns=store.config.dropped_columns,
        telling_columns=store.config.telling_columns,
        rare_classes=[classes.names[index] for index in store.config.rare if index in classes.live],
        false_alarm_budget=store.alarm_budget,
        devices=sum(member.state == "active" for member in members),
        online=sum(member.online for member in members),
        unconfirmed=[member.name for member in members if not member.up_to_date],
        open_requests=[record.number for record in requests if record.state != "failed"],
        unmet_requests=[record.number for record in requests if record.state == "failed"],
        training=run(latest) if latest else None,
        dropped_messages={} if store.groups else live.dropped,
        late={m.name: m.last_seen for m in members if m.late and m.last_seen},
        waiting_since={record.number: record.asked.received for record in requests},
        hindered={m.name: m.hindrance for m in members if m.hindrance and m.online},
        twins={name: agents for name, agents in live.clones.items() if store.members.get(name)},
        outage=live.outage,
        retraining_advice="" if store.groups else subtract.retraining_advice(store.ledger.drift),
        network=store.network,
        model_advice=family_of(store.network).advice(store.ledger, store.model),
        held=run(runs[held.run]) if (held := store.held) else None,
        evaluation=evaluation,
        old_agents=[m.name for m in everyone if m.needs_upgrade],
        not_in_model=outside if len(outside) < len(holders) else [],
        paused=[member.name for member in active if member.paused],
        warnings=store.notices,
        due=due,
        due_soon=sorted(number for number, day in due.items() if day <= now().date() + _SOON),
        schedule=schedule(store),
        move=move(store) if store.move else None,
        key=key(store),
        budget_from_sites=store.site_thresholds is not None,
        budget_is_unkept=bool(store.alarm_budget) and store.model.description.threshold is None,
        incomplete_requests=[n for n in sorted(store.incomplete) if store.requests.get(n)],
        kept_attacks=len(caught),
        kept_attacks_missed=int((~caught).sum()),
    )


def schedule(store: Store) -> ScheduleReport | None:
    set_up = store.schedule
    return ScheduleReport(set_up.seconds, set_up.due, set_up.note) if set_up else None


def move(store: Store) -> MoveReport:
    def why(member: Member) -> str:
        if member.needs_upgrade:
            return OLD_AGENT
        return member.pending.failure if member.keys and member.pending else "it has not joined"

    waiting = {member.name: why(member) for member in moving.stragglers(store)}
    return MoveReport(
        store.broker_settings.url, under_way.old.url if (under_way := store.move) else None, waiting
    )


def key(store: Store) -> KeyReport:
    fleet = store.config.fleet
    signing = key_id(fleet.present_keys.signing)
    return KeyReport(signing, len(fleet.handovers), enrolment.with_old_key(store))


def alerts(store: Store, only: str | None = None) -> list[AlertReport]:
    """Of all sites, or `only` of one. Less any hours that a wrong clock has put into the future."""
    hour = int(now().timestamp()) // 3600
    by_site = store.alerts.by_site() if only is None else {only: store.alerts.get(only) or []}
    return [
        AlertReport(site, datetime.fromtimestamp(3600 * each.hour, timezone.utc), *each[1:])
        for site, counts in by_site.items()
        for each in counts
        if hour - _ALERT_HOURS < each.hour <= hour + 1
    ]


def _live_status(store: Store) -> LiveStatus:
    return (store.live_statuses.get("pulse") if is_locked(store.folder) else None) or LiveStatus()
