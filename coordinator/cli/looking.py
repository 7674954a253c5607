"""Commands that only look: the status, the lists and the report."""

from pathlib import Path
from typing import Annotated

from typer import Option

from coordinator.cli.options import FleetFolder, Url, connect
from coordinator.operations import looking as ops
from coordinator.operations.command import LARGEST_PAGE
from coordinator.status.concerns import summaries
from coordinator.status.reports import DeviceReport
from coordinator.terminal import describe_evaluation, print_table
from coordinator.wording import abridged, moment
from edge_sdk.common.cli.options import HERE, AsJson, path_option
from edge_sdk.common.cli.program import Commands
from edge_sdk.common.cli.shell import say, say_json, tell
from edge_sdk.common.storage.files import write_atomically


def status(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Show the fleet at a glance."""
    fleet = connect(folder, url).run(ops.Status())
    if as_json:
        return say_json(fleet)
    model = fleet.model
    say(f"Fleet {fleet.fleet} at {fleet.broker}: {'serving' if fleet.serving else 'not serving'}")
    figures = f"macro-F1 {model.macro_f1:.1f}, false alarms {model.false_alarms:.1f}%"
    budget = f" (budget {fleet.false_alarm_budget:g}%)" if fleet.false_alarm_budget else ""
    rows = f"{model.validation_rows:,} of " if model.validation_rows else ""
    own = f"validation {figures}{budget}, on {rows}the coordinator's rows"
    judged = own if model.is_validated else "the coordinator has no rows to judge it by"
    say(f"Model {model.version}: {judged}. Its kind is {fleet.network}.")
    say(f"Devices: {fleet.devices} active, {fleet.online} online")
    if run := fleet.training:
        say(f"Run {run.number}: {run.state}, {len(run.curve)} of {run.rounds} rounds. {run.note}")
    if fleet.forgotten_classes:
        say(f"Forgotten classes: {abridged(fleet.forgotten_classes)}")
    if dropped := [f"{count} {why}" for why, count in fleet.dropped_messages.items()]:
        say(f"Dropped messages: {abridged(dropped)}")
    if fleet.schedule:
        say(fleet.schedule.in_words())
    if fleet.evaluation:
        describe_evaluation(fleet.evaluation, in_full=False)
    say("Needs attention:" if fleet.concerns else "Nothing needs attention.")
    for concern in summaries(fleet.concerns):
        say(f"{'!' if concern.kind.is_grave else '-'} {concern.text} [{concern.name}]")
    if fleet.acknowledged:
        say(f"Acknowledged: {abridged([each.key.strip('/') for each in fleet.acknowledged])}")


def alerts(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the last two days' alerts by hour and class, of the devices that share their counts."""
    counts = connect(folder, url).every(ops.ListAlerts)
    if as_json:
        return say_json(counts)
    if not counts:
        return say(
            "No alert counts. A device shares them after `rescind-edge limits --share-alerts`."
        )
    rows = ((each.site, moment(each.hour), each.label, f"{each.alerts:,}") for each in counts)
    print_table(("Site", "Hour", "Class", "Alerts"), rows)


def devices(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the devices."""
    members = connect(folder, url).every(ops.ListDevices)
    if as_json:
        return say_json(members)
    print_table(
        (
            "Name",
            "Pseudonym",
            "Group",
            "State",
            "Online",
            "Last flow",
            "Rows",
            "Model",
            "Agent",
            "Last seen",
            "Yet to confirm",
        ),
        (
            (
                m.name,
                m.pseudonym,
                m.group,
                _state(m),
                "yes" if m.online else "no",
                moment(m.vitals.last_flow if m.vitals else None),
                f"{m.rows:,}",
                m.model or "",
                m.release,
                moment(m.last_seen),
                m.awaited,
            )
            for m in members
        ),
    )


def models(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the released models, with their validation figures."""
    found = connect(folder, url).every(ops.ListModels)
    if as_json:
        return say_json(found)
    print_table(
        ("Version", "Digest", "Released", "From", "Macro-F1", "False alarms"),
        (
            (
                m.version,
                m.digest[:12],
                moment(m.released),
                m.cause,
                f"{m.macro_f1:.1f}" if m.is_validated else "-",
                f"{m.false_alarms:.1f}%" if m.is_validated else "-",
            )
            for m in found
        ),
    )


def classes(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Show each class, with its recall on the validation rows."""
    found = connect(folder, url).every(ops.ListClasses)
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
    write_atomically(out, connect(folder, url).run(ops.Report()))
    tell(
        as_json,
        {"report": str(out)},
        f"Wrote {out}. It needs no network, and names devices and classes.",
    )


def changes(
    last: Annotated[
        int, Option(min=1, max=LARGEST_PAGE, metavar="N", help="How many to show.")
    ] = 50,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, the newest first."""
    found = connect(folder, url).run(ops.ListChanges(limit=last)).items
    if as_json:
        return say_json(found)
    print_table(
        ("Change", "Made", "By", "Action", "Details"),
        (
            (
                each.number,
                f"{each.made:%Y-%m-%d %H:%M:%S} UTC",
                f"{each.author.name} ({each.author.role}, {each.author.by})",
                each.action if each.outcome == "done" else f"{each.action} ({each.outcome})",
                each.in_words(),
            )
            for each in found
        ),
    )


def _state(device: DeviceReport) -> str:
    marks = {"revoked": device.revoked, "paused": device.paused}
    return ", ".join([device.state, *(mark for mark, applies in marks.items() if applies)])


COMMANDS: Commands = {
    "status": status,
    "devices": devices,
    "models": models,
    "alerts": alerts,
    "report": report,
    "changes": changes,
}
