"""What needs an operator's attention.

This is the only list of it. `rescind status`, the console's first page and its sites, the HTML
report and the metrics all show `FleetReport.concerns`, in the words of `KINDS`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from typing import Literal

from msgspec.structs import replace

from coordinator.status import reports, site_reports
from coordinator.status.reports import Concern, DeviceReport, FleetReport
from coordinator.status.site_reports import EvaluationReport
from coordinator.store.folder import Store
from coordinator.store.records import now
from coordinator.wording import abridged, age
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
    "due": Kind("requests", "Requests that are due within a week, or overdue", is_grave=True),
    "cloned": Kind("sites", "Several agents claim one name", "Enrol one under another name.",
                   "Cloned", is_grave=True),
    "late": Kind("sites", "Silent for over an hour", "Run `rescind-edge doctor` there.",
                 "Silent", is_grave=True),
    "old_agent": Kind("sites", "Offline for an old agent", "Upgrade it.",
                      "Old agent", is_grave=True),
    "held": Kind("held", "A model is held", "`rescind promote` or `rescind discard` settles it."),
    "worse": Kind("sites", "The held model is clearly worse", badge="Held model is worse"),
    "run": Kind("training", "The last run led to no model"),
    "model": Kind("training", ""),
    "budget": Kind("training", "The false-alarm budget is not kept, for want of benign rows",
                   "See `rescind false-alarms`."),
    "open": Kind("requests", "Requests that are still open"),
    "incomplete": Kind("requests", "Requests that could not search everything"),
    "moving": Kind("service", "The fleet is moving to a new broker",
                   "`rescind move-broker --finish` gives up on the rest; `--cancel` goes back."),
    "at_old_broker": Kind("sites", "Still at the old broker", badge="At the old broker"),
    "with_old_key": Kind("sites", "Yet to follow the new key", badge="Old key"),
    "unconfirmed": Kind("sites", "Yet to confirm the latest model or wipe", badge="Unconfirmed"),
    "hindered": Kind("sites", "Not training", badge="Not training"),
    "paused": Kind("sites", "Paused", "Resume it, or remove it.", "Paused"),
    "disagreement": Kind("sites", "Sites disagree", badge="Disagrees"),
    "jump": Kind("sites", "Rows jumped", badge="Rows jumped"),
    "not_in_model": Kind("training", "With rows that the model has not learned from",
                         "The next run will learn from them."),
}
# fmt: on
_RANKS = {name: rank for rank, name in enumerate(KINDS)}
_SENTENCES = ("disagreement", "jump")  # whose details name their own subjects


@dataclass(frozen=True)
class Summary:
    kind: Kind
    text: str


def status(store: Store) -> FleetReport:
    return status_from(store, reports.devices(store), site_reports.evaluation(store))


def status_from(
    store: Store, devices: list[DeviceReport], evaluation: EvaluationReport
) -> FleetReport:
    """For a caller that has the two slow parts already."""
    fleet = reports.fleet(store, devices, evaluation)
    found = [*_of_the_fleet(fleet), *_of_requests(fleet), *_of_sites(fleet, devices)]
    return replace(fleet, concerns=sorted(found, key=lambda concern: _RANKS[concern.kind]))


def summaries(concerns: list[Concern], most: int = 20) -> list[Summary]:
    """A sentence or two for each kind, which names at most so many subjects."""
    by_kind = groupby(concerns, lambda concern: concern.kind)
    return [Summary(KINDS[name], _in_words(name, list(group), most)) for name, group in by_kind]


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
    if not fleet.serving:
        yield Concern("stopped")
    if fleet.outage:
        yield Concern("outage", detail=advice(fleet.outage))
    if fleet.move:
        yield Concern("moving", detail=f"keep {fleet.move.old} running")
    if held := fleet.held:
        yield Concern("held", detail=f"that of run {held.number}. {held.note}".strip())
    if (run := fleet.training) and run.state in ("failed", "rejected"):
        fate = "failed" if run.state == "failed" else "was rejected"
        yield Concern("run", detail=f"run {run.number} {fate} ({run.note})")
    for text in filter(None, (fleet.model_advice, fleet.retraining_advice)):
        yield Concern("model", detail=text)
    if fleet.budget_is_unkept:
        yield Concern("budget")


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
        "late": {name: _lasting(since) for name, since in fleet.late.items()},
        "old_agent": dict.fromkeys(fleet.old_agents, ""),
        "worse": {site.name: "; ".join(site.losses) for site in scores if site.losses},
        "at_old_broker": fleet.move.waiting if fleet.move else {},
        "with_old_key": dict.fromkeys(fleet.key.waiting if fleet.key else [], ""),
        "unconfirmed": {each.name: _awaited(each) for each in devices if each.awaited},
        "hindered": fleet.hindered,
        "paused": dict.fromkeys(fleet.paused, ""),
        "not_in_model": dict.fromkeys(fleet.not_in_model, ""),
    }
    for kind, by_name in details.items():
        yield from (Concern(kind, name, detail) for name, detail in by_name.items())
    for warning in fleet.warnings:
        yield from (Concern(warning.kind, name, warning.text) for name in warning.sites)


def _awaited(device: DeviceReport) -> str:
    if device.revoked:
        return f"{device.awaited}; it is revoked, so erase its disk yourself"
    return device.awaited if device.online else f"{device.awaited}, once it is online again"


def _lasting(since: datetime) -> str:
    return f"for {age(now() - since)}"
