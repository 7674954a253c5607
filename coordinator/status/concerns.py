"""What needs an operator's attention.

This is the only list of it. `rescind status`, the console's first page and its sites, the HTML
report and the metrics all show `FleetReport.concerns`, in the words of `KINDS`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from coordinator.status import reports, site_reports
from coordinator.status.reports import Concern, DeviceReport, FleetReport
from coordinator.status.site_reports import EvaluationReport
from coordinator.store.folder import Store
from coordinator.store.records import Vitals, now
from coordinator.wording import abridged, age
from protocol.crypto.keys import sha256
from protocol.errors import InvalidInput, NotFound
from protocol.transport.outages import advice

Topic = Literal["service", "requests", "sites", "held", "training"]


@dataclass(frozen=True)
class Kind:
    topic: Topic
    heading: str
    next_step: str = ""
    badge: str = ""  # beside a site's name
    is_grave: bool = False


# The gravest first.
# fmt: off
KINDS = {
    "stopped": Kind("service", "The coordinator is not running, so no device counts as online",
                    "Start `rescind serve`.", is_grave=True),
    "outage": Kind("service", "The broker is out of reach", is_grave=True),
    "unmet": Kind("requests", "Requests that are unmet", "See `rescind requests`.", is_grave=True),
    "due": Kind("requests", "Requests that are due within a week, or overdue",
                "See whom they await.", is_grave=True),
    "cloned": Kind("sites", "Several agents claim one name", "Enrol one under another name.",
                   "Cloned", is_grave=True),
    "alarm": Kind("sites", "It would not witness the latest release",
                  "If this folder was put back from a copy, `rescind restore` a backup instead.",
                  "Alarm", is_grave=True),
    "late": Kind("sites", "Silent for over an hour", "Run `rescind-edge doctor` there.",
                 "Silent", is_grave=True),
    "old_agent": Kind("sites", "Offline for an old agent", "Upgrade it.",
                      "Old agent", is_grave=True),
    "disk": Kind("sites", "Nearly out of disk", "Make room there, or no erasure can finish.",
                 "Disk full", is_grave=True),
    "offline": Kind("sites", "Offline", "Check its power, its link and its service.", "Offline"),
    "not_detecting": Kind("sites", "Not detecting",
                          "Run `rescind-edge run --follow LOG` there.", "Not detecting"),
    "no_flows": Kind("sites", "Its log has no flows", "Check its sensor.", "No flows"),
    "held": Kind("held", "A model is held", "`rescind promote` or `rescind discard` settles it."),
    "worse": Kind("sites", "The held model is clearly worse",
                  "Compare the models before you promote it.", "Held model is worse"),
    "run": Kind("training", "The last run led to no model", "Mend that, and train again."),
    "model": Kind("training", ""),
    "missed": Kind("training", "The model misses attacks that were kept as checks",
                   "Trace them with `rescind blame`."),
    "budget": Kind("training", "The false-alarm budget is not kept, for want of benign rows",
                   "See `rescind false-alarms`."),
    "open": Kind("requests", "Requests that are still open", "They go on by themselves."),
    "incomplete": Kind("requests", "Requests that could not search everything",
                       "Tell whoever asked."),
    "moving": Kind("service", "The fleet is moving to a new broker",
                   "`rescind move-broker --finish` gives up on the rest; `--cancel` goes back."),
    "at_old_broker": Kind("sites", "Still at the old broker", "Let it come online.",
                          "At the old broker"),
    "with_old_key": Kind("sites", "Yet to follow the new key", "Let it come online.", "Old key"),
    "unconfirmed": Kind("sites", "Yet to confirm the latest model or wipe",
                        "Acknowledge this if it never will.", "Unconfirmed"),
    "hindered": Kind("sites", "Not training", "See `rescind-edge status` there.", "Not training"),
    "clock": Kind("sites", "Its clock is wrong", "Set it, or erasures by period miss its flows.",
                  "Wrong clock"),
    "rows": Kind("sites", "Nearly at its limit of rows", "Raise the limit.", "Nearly full"),
    "refused": Kind("sites", "Its owner refuses orders", "Ask the owner.", "Refuses orders"),
    "expired": Kind("sites", "Its ticket has expired", "Make a new one.", "Ticket expired"),
    "paused": Kind("sites", "Paused", "Resume it, or remove it.", "Paused"),
    "disagreement": Kind("sites", "Sites disagree", "Check their labels.", "Disagrees"),
    "jump": Kind("sites", "Rows jumped", "Ask what was added.", "Rows jumped"),
    "not_in_model": Kind("training", "With rows that the model has not learned from",
                         "The next run will learn from them."),
}
# fmt: on
_RANKS = {name: rank for rank, name in enumerate(KINDS)}
_MOMENTARY = ("stopped", "outage")  # nothing tells one occasion of these from the next
_SENTENCES = ("disagreement", "jump")  # whose details name their own subjects


@dataclass(frozen=True)
class Summary:
    kind: Kind
    text: str
    name: str  # of its kind

    @property
    def can_be_acknowledged(self) -> bool:
        return self.name not in _MOMENTARY


def status(store: Store) -> FleetReport:
    return status_from(store, reports.devices(store), site_reports.evaluation(store))


def status_from(
    store: Store, devices: list[DeviceReport], evaluation: EvaluationReport
) -> FleetReport:
    """For a caller that has the two slow parts already."""
    fleet = reports.fleet(store, devices, evaluation)
    found = [*_of_the_fleet(fleet), *_of_requests(fleet), *_of_sites(fleet, devices)]
    found, seen = sorted(found, key=lambda concern: _RANKS[concern.kind]), store.acknowledged
    known = [each for each in found if seen.get(each.key) == each.occasion]
    new = [each for each in found if seen.get(each.key) != each.occasion]
    return replace(fleet, concerns=new, acknowledged=known)


def chosen(store: Store, kind: str, subjects: list[str]) -> list[Concern]:
    """To be acknowledged: all of a kind, or those about some subjects."""
    if kind not in KINDS or kind in _MOMENTARY:
        usable = ", ".join(name for name in KINDS if name not in _MOMENTARY)
        raise InvalidInput(f"{kind[:40]!r} cannot be acknowledged; use one of {usable}")
    fleet = status(store)
    present = (each for each in fleet.concerns + fleet.acknowledged if each.kind == kind)
    found = [each for each in present if not subjects or each.subject in subjects]
    if not found or {*subjects} - {each.subject for each in found}:
        raise NotFound("there is no such concern now; `rescind status` lists them")
    return found


def summaries(concerns: list[Concern], most: int = 20) -> list[Summary]:
    """A sentence or two for each kind, which names at most so many subjects."""
    by_kind = groupby(concerns, lambda concern: concern.kind)
    return [
        Summary(KINDS[name], _in_words(name, list(group), most), name) for name, group in by_kind
    ]


def at_its_site(concern: Concern) -> str:
    """For the page of the device that it is about."""
    if concern.kind in _SENTENCES:
        return concern.detail
    return _sentences(KINDS[concern.kind], concern.detail)


def _in_words(name: str, concerns: list[Concern], most: int) -> str:
    if name in _SENTENCES or not concerns[0].subject:
        details = list(dict.fromkeys(concern.detail for concern in concerns))
        rest = [f"And {len(details) - most:,} more."] if len(details) > most else []
        return _sentences(KINDS[name], " ".join(details[:most] + rest))
    named = [f"{c.subject} ({c.detail})" if c.detail else c.subject for c in concerns]
    return _sentences(KINDS[name], abridged(named, most))


def _sentences(kind: Kind, detail: str) -> str:
    told = ": ".join(filter(None, (kind.heading, detail))).removesuffix(".")
    return f"{told}. {kind.next_step}".strip()


def _of_the_fleet(fleet: FleetReport) -> Iterator[Concern]:
    details = [("stopped", "")] if not fleet.serving else []
    if fleet.outage:
        details.append(("outage", advice(fleet.outage)))
    if fleet.move:
        details.append(("moving", f"keep {fleet.move.old} running"))
    if held := fleet.held:
        details.append(("held", f"that of run {held.number}. {held.note}".strip()))
    if (run := fleet.training) and run.state in ("failed", "rejected"):
        fate = "failed" if run.state == "failed" else "was rejected"
        details.append(("run", f"run {run.number} {fate} ({run.note})"))
    if text := f"{fleet.model_advice} {fleet.retraining_advice}".strip():
        details.append(("model", text))
    if missed := fleet.kept_attacks_missed:
        details.append(("missed", f"{missed:,} of {fleet.kept_attacks:,}"))
    if fleet.budget_is_unkept:
        details.append(("budget", ""))
    yield from (Concern(kind, "", detail, _digest(detail)) for kind, detail in details)


def _of_requests(fleet: FleetReport) -> Iterator[Concern]:
    for number, since in fleet.waiting_since.items():
        kind = "unmet" if number in fleet.unmet_requests else "open"
        yield Concern(kind, str(number), _lasting(since))
    for number in fleet.due_soon:
        yield Concern("due", str(number), str(fleet.due[number]))
    for number in fleet.incomplete_requests:
        yield Concern("incomplete", str(number))


def _of_sites(fleet: FleetReport, devices: list[DeviceReport]) -> Iterator[Concern]:
    scores = fleet.evaluation.sites if fleet.evaluation else []
    details: dict[str, dict[str, str]] = {
        "cloned": {name: " and ".join(agents) for name, agents in fleet.twins.items()},
        "old_agent": dict.fromkeys(fleet.old_agents, ""),
        "worse": {site.name: "; ".join(site.losses) for site in scores if site.losses},
        "at_old_broker": fleet.move.waiting if fleet.move else {},
        "with_old_key": dict.fromkeys(fleet.key.waiting if fleet.key else [], ""),
        "hindered": fleet.hindered,
        "paused": dict.fromkeys(fleet.paused, ""),
        "not_in_model": dict.fromkeys(fleet.not_in_model, ""),
    }
    for kind, by_name in details.items():
        yield from (Concern(kind, name, told, _digest(told)) for name, told in by_name.items())
    for warning in fleet.warnings:
        occasion = _digest(str(sorted({s for each in fleet.warnings for s in each.sites})))
        yield from (Concern(warning.kind, name, warning.text, occasion) for name in warning.sites)
    for device in devices:
        yield from _of_a_site(
            device, is_judged=fleet.serving and not fleet.outage, old=fleet.old_agents
        )


def _of_a_site(device: DeviceReport, *, is_judged: bool, old: list[str]) -> Iterator[Concern]:
    """Without the service or its broker, nothing can be said of who is online."""
    name, seen, vitals = device.name, device.last_seen, device.vitals
    if device.alarm:
        yield Concern("alarm", name, device.alarm, _digest(device.alarm))
    if device.awaited:
        yield Concern("unconfirmed", name, _awaited(device), _digest(device.awaited))
    if device.state in ("leaving", "removed") or device.revoked:
        return
    if device.ticket_until:
        if device.ticket_until < now():
            yield Concern("expired", name, "", str(device.ticket_until))
    elif seen and device.late:
        yield Concern("late", name, _lasting(seen), str(seen))
    elif seen and is_judged and not device.online and name not in old:
        yield Concern("offline", name, f"last heard {age(now() - seen)} ago", str(seen))
    if device.orders == "refused":
        yield Concern("refused", name)
    if vitals and device.online:
        for kind, since in vitals.troubles.items():
            yield Concern(kind, name, _trouble(kind, vitals), str(since))


def _trouble(kind: str, vitals: Vitals) -> str:
    side = "ahead" if vitals.minutes_ahead > 0 else "behind"
    details = {
        "clock": f"{age(timedelta(minutes=abs(vitals.minutes_ahead)))} {side}",
        "disk": f"{vitals.free:,} MiB are free",
        "rows": f"{vitals.rows:,} of {vitals.most_rows:,}",
    }
    last = f"its last flow was {age(now() - vitals.last_flow)} ago" if vitals.last_flow else ""
    return details.get(kind, last)


def _digest(detail: str) -> str:
    """What is stored of an acknowledgement must not outlast the data that it was about."""
    return sha256(detail.encode(errors="replace")).hex()[:8]


def _awaited(device: DeviceReport) -> str:
    if device.revoked:
        return f"{device.awaited}; it is revoked, so erase its disk yourself"
    return device.awaited if device.online else f"{device.awaited}, once it is online again"


def _lasting(since: datetime) -> str:
    return f"for {age(now() - since)}"
