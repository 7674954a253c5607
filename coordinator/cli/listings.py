"""Commands that only look: the status, the lists and the report."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

from coordinator.cli.handing_over import describe_move
from coordinator.cli.options import FleetFolder, Url
from coordinator.cli.reach import reach
from coordinator.cli.sites import MOST_SHOWN, describe_evaluation
from coordinator.reports import RequestReport
from coordinator.service.schedule import schedule_in_words
from coordinator.store.records import now
from coordinator.terminal import print_table
from coordinator.wording import abridged, age
from edge_sdk.common.cli.options import HERE, AsJson, path_option
from edge_sdk.common.cli.shell import say, say_json
from protocol.receipts.statement import sum_up
from protocol.transport.mqtt import advice


def status(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Show the fleet at a glance."""
    fleet = reach(folder, url).status()
    if as_json:
        return say_json(fleet)
    model = fleet.model
    say(f"Fleet {fleet.fleet} at {fleet.broker}: {'serving' if fleet.serving else 'not serving'}")
    if fleet.outage:
        say(f"The broker is OUT OF REACH: {advice(fleet.outage)}")
    figures = f"macro-F1 {model.macro_f1:.1f}, false alarms {model.false_alarms:.1f}%"
    budget = f" (budget {fleet.false_alarm_budget:g}%)" if fleet.false_alarm_budget else ""
    rows = f"{model.validation_rows:,} of " if model.validation_rows else ""
    own = f"validation {figures}{budget}, on {rows}the coordinator's rows"
    judged = own if model.is_validated else "the coordinator has no rows to judge it by"
    say(f"Model {model.version}: {judged}. Its kind is {fleet.network}.")
    say(f"Devices: {fleet.devices} active, {fleet.online} online")
    if run := fleet.training:
        say(f"Run {run.number}: {run.state}, {len(run.curve)} of {run.rounds} rounds. {run.note}")
    ages = {n: f"{n} (for {_age(since)})" for n, since in fleet.waiting_since.items()}
    lists = {
        "Forgotten classes": fleet.forgotten_classes,
        "Yet to confirm the latest model or wipe": fleet.unconfirmed,
        "Late devices": [f"{name} (for {_age(since)})" for name, since in fleet.late.items()],
        "Not training": [f"{name} ({why})" for name, why in fleet.hindered.items()],
        "Paused": fleet.paused,
        "With rows that the model has not learned from": fleet.not_in_model,
        "Offline for an old agent (upgrade it)": fleet.old_agents,
        "Yet to follow the new key": fleet.key.waiting if fleet.key else [],
        "ONE IDENTITY, SEVERAL AGENTS": [
            f"{n} ({' and '.join(a)})" for n, a in fleet.twins.items()
        ],
        "Open requests": [ages[number] for number in fleet.open_requests],
        "UNMET requests (see `rescind requests`)": [ages[n] for n in fleet.unmet_requests],
        "Requests that could not search everything": list(map(str, fleet.incomplete_requests)),
        "DUE within a week, or overdue": [f"request {n} ({fleet.due[n]})" for n in fleet.due_soon],
        "Dropped messages": [f"{count} {why}" for why, count in fleet.dropped_messages.items()],
    }
    for title, items in lists.items():
        if items:
            say(f"{title}: {abridged(items)}")
    if fleet.move:
        describe_move(fleet.move)
    if fleet.schedule:
        say(schedule_in_words(fleet.schedule))
    if fleet.budget_is_unkept:
        say("The false-alarm budget is NOT KEPT, for want of benign rows; see `false-alarms`")
    if fleet.evaluation:
        describe_evaluation(fleet.evaluation, in_full=False)
    for warning in fleet.warnings[:MOST_SHOWN]:
        say(f"WARNING: {warning.text}")
    if fleet.held:
        say(f"Run {fleet.held.number} is HELD: `rescind promote` or `rescind discard` settles it")
    for line in filter(None, (fleet.model_advice, fleet.retraining_advice)):
        say(line)


def alerts(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the last two days' alerts by hour and class, of the devices that share their counts."""
    counts = reach(folder, url).alerts()
    if as_json:
        return say_json(counts)
    if not counts:
        return say(
            "No alert counts. A device shares them after `rescind-edge limits --share-alerts`."
        )
    rows = ((each.site, _moment(each.hour), each.label, f"{each.alerts:,}") for each in counts)
    print_table(("Site", "Hour", "Class", "Alerts"), rows)


def devices(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the devices."""
    members = reach(folder, url).devices()
    if as_json:
        return say_json(members)
    print_table(
        ("Name", "Pseudonym", "State", "Online", "Rows", "Model", "Last seen", "Yet to confirm"),
        (
            (
                m.name,
                m.pseudonym,
                m.state + ", revoked" * m.revoked + ", paused" * m.paused,
                "yes" if m.online else "no",
                f"{m.rows:,}",
                m.model or "",
                _moment(m.last_seen),
                m.awaited,
            )
            for m in members
        ),
    )


def requests(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the deletion requests, with why each waits or failed."""
    found = reach(folder, url).requests()
    if as_json:
        return say_json(found)
    print_table(
        ("Request", "Received", "Of", "State", "Detail"),
        (
            (
                r.number,
                _moment(r.received),
                f"flows {r.flows}" if r.flows else f"{r.scope} {', '.join(r.subjects)}",
                r.state,
                _detail(r),
            )
            for r in found
        ),
    )


def models(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the released models, with their validation figures."""
    found = reach(folder, url).models()
    if as_json:
        return say_json(found)
    print_table(
        ("Version", "Digest", "Released", "From", "Macro-F1", "False alarms"),
        (
            (
                m.version,
                m.digest[:12],
                _moment(m.released),
                m.cause,
                f"{m.macro_f1:.1f}" if m.is_validated else "-",
                f"{m.false_alarms:.1f}%" if m.is_validated else "-",
            )
            for m in found
        ),
    )


def classes(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Show each class, with its recall on the validation rows."""
    found = reach(folder, url).classes()
    if as_json:
        return say_json(found)
    print_table(
        ("Class", "Kind", "Coordinator's rows", "Devices' rows", "Recall"),
        (
            (
                each.name,
                "forgotten" if each.forgotten else "benign" if each.benign else "attack",
                f"{each.own_rows:,}",
                f"{each.device_rows:,}",
                "" if each.recall is None else f"{each.recall:.1f}%",
            )
            for each in found
        ),
    )


def report(
    out: Annotated[Path, path_option(help="The file to write.")] = Path("report.html"),
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML file about the fleet, its model and every removal."""
    reach(folder, url).report(out)
    if as_json:
        return say_json({"report": str(out)})
    say(f"Wrote {out}. It needs no network, and names devices and classes.")


def _detail(request: RequestReport) -> str:
    if not (removal := request.removal) or request.state == "failed":
        return request.activity
    waits = f"; yet to search: {abridged(request.outstanding, 5)}" if request.outstanding else ""
    later = f"; see request {request.followed_by}" if request.followed_by else ""
    return f"by {removal.method} ({sum_up(removal)}{waits}{later}): {request.receipt}"


def _age(since: datetime) -> str:
    return age(now() - since)


def _moment(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC" if moment else ""
