"""Commands about a deletion request: say what would go, ask, and follow it to its receipt."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from typer import Argument, Option

from coordinator import terminal
from coordinator.cli.incidents import describe_trial
from coordinator.cli.options import FLEET_VARIABLE, FleetFolder, NoWait, Url, connect
from coordinator.operations import removal as ops
from coordinator.operations.executor import Runner
from coordinator.operations.incidents import Trial
from coordinator.operations.uploads import Local
from coordinator.status.removals import AWAY, consequences, terms
from coordinator.status.reports import RequestReport
from coordinator.terminal import MOST_SHOWN, print_sites, print_table
from coordinator.wording import abridged, moment
from edge_sdk.common.cli.options import (
    HERE,
    Addresses,
    AsJson,
    DryRun,
    KeepOut,
    Reference,
    Since,
    TimeZone,
    Until,
    Yes,
    path_argument,
    path_option,
)
from edge_sdk.common.cli.program import Commands
from edge_sdk.common.cli.shell import confirm, say, say_json
from edge_sdk.common.cli.verify import describe_removal, verify_command
from edge_sdk.common.verification import BUNDLED_CERTIFICATE
from protocol.errors import InvalidInput
from protocol.origins import Calendar
from protocol.receipts.selector import in_words, period
from protocol.receipts.statement import sum_up

Method = Annotated[str, Option(metavar="NAME", help="The method to try first.")]
Due = Annotated[str | None, Option(metavar="DATE", help="`status` warns as this day nears.")]
RequestNumber = Annotated[
    int, Argument(metavar="REQUEST", help="Its number in `rescind requests`.")
]


def forget(
    context: typer.Context,
    devices: Annotated[
        list[str] | None,
        Option("--device", metavar="NAME...", help="Devices to remove, or else to search."),
    ] = None,
    more: Annotated[list[str] | None, Argument(hidden=True)] = None,  # after a list's first
    label: Annotated[
        str | None, Option("--class", metavar="NAME", help="A class to forget.")
    ] = None,
    addresses: Addresses = None,
    since: Since = None,
    until: Until = None,
    keep_out: KeepOut = False,
    time_zone: TimeZone = None,
    compromised: Annotated[
        bool, Option("--compromised", help="Also revoke the devices, at once.")
    ] = False,
    strict: Annotated[
        bool,
        Option("--strict", help="Escalate unless forgetting can be shown, and wait for no site."),
    ] = False,
    method: Method = "auto",
    trial: Annotated[
        bool, Option("--trial", help="Only show the model without the data. Deploy nothing.")
    ] = False,
    flows: Annotated[
        Path | None, path_option(help="With --trial: flows to show the answers to.")
    ] = None,
    reference: Reference = "",
    due: Due = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Take devices, a class, or the flows of an address or a period out of the model, for good."""
    # No device's name has a dot or a colon, and every address has.
    devices = [*(devices or []), *(w for w in more or [] if devices and not _is_address(w))]
    addresses = [*(addresses or []), *(w for w in more or [] if addresses and w not in devices)]
    erases = bool(addresses or keep_out) or (since, until) != (None, None)
    if bool(devices or erases) == (label is not None) or {*(more or [])} - {*devices, *addresses}:
        context.fail("give either --device NAME..., --class NAME, or --address, --from and --to")
    if erases and compromised:
        context.fail("--compromised is about whole devices")
    if flows and not trial:
        context.fail("--flows goes with --trial")
    if trial and (strict or compromised or reference or due):
        context.fail("a trial files no request, so it takes only --flows and --method")
    fleet, calendar = connect(folder, url), Calendar.of(time_zone)
    what = ", ".join(devices) or f"the class {label}"
    if erases:
        selected = in_words(addresses, since, until, calendar)
        what = f"the flows {selected}, at {', '.join(devices) or 'every site'}"
        # Here, since a server that is reached by --url may be in another zone.
        since, until = (
            each.isoformat() if each else None for each in period(since, until, calendar)
        )
    if trial:
        sample = Local.of(flows) if flows else None
        with terminal.progress_bar("Trying the removal"):
            tried = fleet.run(Trial(devices, label, addresses, since, until, None, sample, method))
        return say_json(tried) if as_json else describe_trial(tried, what)
    deletion: ops.Deletion = ops.Forget(devices, label, method, compromised, strict)
    if erases:
        deletion = ops.Erase(addresses, since, until, devices, keep_out, None, method, strict)
    deletion = replace(deletion, reference=reference, due=due, dry_run=dry_run)
    if erases and yes and not dry_run:  # the count would only delay it
        say(f"Erasing {what}.", aside=True)
    else:
        _preview(fleet, deletion, what if erases else "", yes, as_json)
    if not dry_run:
        _follow(fleet, deletion, no_wait, as_json)


def remove_rows(
    file: Annotated[Path, path_argument("FILE", "The flows to delete.")],
    reference: Reference = "",
    due: Due = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Delete the flows in FILE, and retrain without them. This cannot be undone."""
    fleet = connect(folder, url)
    deletion = ops.RemoveRows(Local.of(file), reference=reference, due=due, dry_run=dry_run)
    _preview(fleet, deletion, "", yes, as_json)
    if not dry_run:
        _follow(fleet, deletion, no_wait, as_json)


def retry(
    request: RequestNumber,
    method: Method = "auto",
    reference: Reference = "",
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Try a failed request again, or with --method retrain make an approximate one exact."""
    _follow(connect(folder, url), ops.Retry(request, method, reference), no_wait, as_json)


def close(
    request: RequestNumber,
    devices: Annotated[
        list[str] | None, Option("--device", metavar="NAME", help="Give up only on this one.")
    ] = None,
    yes: Yes = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """End an erasure whose outstanding sites are gone for good. They are revoked."""
    fleet = connect(folder, url)
    if not yes and (names := devices or fleet.run(ops.ShowRequest(request)).outstanding):
        if not sys.stdin.isatty():
            raise InvalidInput("nobody is there to confirm this; add --yes")
        confirm(f"Revoke {abridged(names)}, and take all that they taught out of the model?")
    _follow(fleet, ops.Close(request, devices or []), no_wait, as_json)


def export(
    request: RequestNumber,
    out: Annotated[
        Path | None, path_option(help="A new folder.  [default: request-REQUEST]")
    ] = None,
    with_model: Annotated[
        bool, Option("--with-model", help="Add today's model and its descent.")
    ] = False,
    audit: Annotated[
        bool, Option("--audit", help="Also add every site's counts, for `verify --recompute`.")
    ] = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Bundle a request's latest receipt with a certificate in plain words."""
    out = out or Path(f"request-{request}")
    command = ops.ExportAudit(request) if audit else ops.Export(request, with_model)
    ops.unpack_bundle(connect(folder, url).run(command), out)
    if as_json:
        return say_json({"bundle": str(out)})
    whom = "an auditor, as it holds the fleet's model" if with_model else "the person who asked"
    if audit:
        whom = "a trusted auditor alone, as it holds every site's counts"
    say(f"Wrote {out}, with its {BUNDLED_CERTIFICATE}. It is for {whom}.")
    option = " --recompute" if audit else ""
    say(f"To check it: rescind-edge verify {out} --key coordinator.pub{option}")


def _preview(fleet: Runner, deletion: ops.Deletion, erased: str, yes: bool, as_json: bool) -> None:
    """Say what would go and, unless it is a dry run, ask whether to go on."""
    preview, dry_run = fleet.run(replace(deletion, dry_run=True)), deletion.dry_run
    will = "would" if dry_run else "will"
    if not (dry_run or yes or sys.stdin.isatty()):
        raise InvalidInput("nobody is there to confirm this; add --yes, or look with --dry-run")
    lines = _findings(preview, erased, will) if erased else [" ".join(consequences(preview, will))]
    for line in (*lines, *terms(preview)):
        say(line, aside=as_json or not dry_run)
    if dry_run and as_json:
        say_json(preview)
    if not (dry_run or yes):
        confirm(
            f"Erase {erased}? This cannot be undone" if erased else "This cannot be undone. Go on?"
        )


def _follow(fleet: Runner, command: ops.Requesting, no_wait: bool, as_json: bool) -> None:
    with terminal.progress_bar("Forgetting") as show:
        request = fleet.complete(command, not no_wait, terminal.request_follower(show))
    for warning in request.warnings:
        say(warning, aside=True)
    if as_json:
        return say_json(request)
    describe(request)


def describe(request: RequestReport) -> None:
    if request.removal:
        describe_removal(request.removal)
        if request.sites:
            say("At each site, before > after:")
            print_sites(request.sites[:MOST_SHOWN], recalls=False)
        say(f"Result: {sum_up(request.removal)}")
        if request.outstanding:
            awaited = abridged(request.outstanding)
            say(f"The final receipt follows by itself, once these have searched: {awaited}")
        say(f"Receipt: {request.receipt}")
    else:
        say(f"Request {request.number} is {request.state}; follow it with `rescind requests`")


def _findings(request: RequestReport, erased: str, will: str) -> Iterator[str]:
    yield f"This {will} erase {erased} ({', then '.join(request.plan)}):"
    for site in request.searches:
        if site.found is None:
            yield f"  {site.name}: unknown, as {site.why_not}"
        else:
            others = {
                "that cannot be searched": site.found.unsearched,
                "that only detection keeps": site.found.remembered,
            }
            besides = "".join(f", and {count:,} {what}" for what, count in others.items() if count)
            yield f"  {site.name}: {site.found.flows:,} flows{besides}"
    if any(site.found is None for site in request.searches):
        yield AWAY


def _is_address(word: str) -> bool:
    return "." in word or ":" in word


def requests(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """List the deletion requests, with why each waits or failed."""
    found = connect(folder, url).every(ops.ListRequests)
    if as_json:
        return say_json(found)
    print_table(
        ("Request", "Received", "Of", "State", "Detail"),
        (
            (
                r.number,
                moment(r.received),
                f"flows {r.flows}" if r.flows else f"{r.scope} {', '.join(r.subjects)}",
                r.state,
                _detail(r),
            )
            for r in found
        ),
    )


def _detail(request: RequestReport) -> str:
    if not (removal := request.removal) or request.state == "failed":
        return request.activity
    waits = f"; yet to search: {abridged(request.outstanding, 5)}" if request.outstanding else ""
    later = f"; see request {request.followed_by}" if request.followed_by else ""
    return f"by {removal.method} ({sum_up(removal)}{waits}{later}): {request.receipt}"


COMMANDS: Commands = {
    "forget": forget,
    "requests": requests,
    "retry": retry,
    "close": close,
    "export": export,
    "verify": verify_command(FLEET_VARIABLE),
}
