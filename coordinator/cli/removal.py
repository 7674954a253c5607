"""Commands about a deletion request: say what would go, ask, and follow it to its receipt."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli.incidents import describe_trial
from coordinator.cli.options import FleetFolder, NoWait
from coordinator.cli.sites import MOST_SHOWN, print_sites
from coordinator.reports import RequestReport
from edge_sdk.common.cli.options import HERE, AsJson, DryRun, Yes, path_argument, path_option
from edge_sdk.common.cli.shell import confirm, say, say_json
from edge_sdk.common.cli.verify import describe_removal
from protocol.errors import InvalidInput
from protocol.receipts.statement import sum_up

Method = Annotated[str, Option(metavar="NAME", help="The method to try first.")]
RequestNumber = Annotated[
    int, Argument(metavar="REQUEST", help="Its number in `rescind requests`.")
]


def forget(
    context: typer.Context,
    devices: Annotated[
        list[str] | None, Option("--device", metavar="NAME...", help="Devices to remove.")
    ] = None,
    more_devices: Annotated[
        list[str] | None, Argument(hidden=True)
    ] = None,  # after --device's first
    label: Annotated[
        str | None, Option("--class", metavar="NAME", help="A class to forget.")
    ] = None,
    compromised: Annotated[
        bool, Option("--compromised", help="Also revoke the devices, at once.")
    ] = False,
    strict: Annotated[
        bool, Option("--strict", help="Escalate unless forgetting can be shown.")
    ] = False,
    method: Method = "auto",
    trial: Annotated[
        bool, Option("--trial", help="Only show the model without the devices. Deploy nothing.")
    ] = False,
    flows: Annotated[
        Path | None, path_option(help="With --trial: flows to show the answers to.")
    ] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Take devices or a class out of the model. This cannot be undone."""
    if bool(devices) == (label is not None) or (more_devices and not devices):
        context.fail("give either --device NAME... or --class NAME")
    if (flows and not trial) or (trial and not devices):
        context.fail("--flows goes with --trial, and --trial with --device")
    coordinator, devices = Coordinator(folder), (devices or []) + (more_devices or [])
    if trial:
        with terminal.progress_bar("Trying the removal"):
            tried = coordinator.trial(devices, flows=flows, method=method)
        return say_json(tried) if as_json else describe_trial(tried)
    ask = partial(
        coordinator.forget,
        devices=devices,
        label=label,
        method=method,
        compromised=compromised,
        strict=strict,
    )
    confirm_and_follow(ask, dry_run=dry_run, yes=yes, no_wait=no_wait, as_json=as_json)


def remove_rows(
    file: Annotated[Path, path_argument("FILE", "The flows to delete.")],
    dry_run: DryRun = False,
    yes: Yes = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Delete the flows in FILE, and retrain without them. This cannot be undone."""
    confirm_and_follow(
        partial(Coordinator(folder).remove_rows, file),
        dry_run=dry_run,
        yes=yes,
        no_wait=no_wait,
        as_json=as_json,
    )


def retry(
    request: RequestNumber,
    method: Method = "auto",
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Try a failed request again, or with --method retrain make an approximate one exact."""
    ask = partial(Coordinator(folder).retry, request, method=method)
    follow(ask, no_wait=no_wait, as_json=as_json)


def export(
    request: RequestNumber,
    out: Annotated[
        Path | None, path_option(help="A new folder.  [default: request-REQUEST]")
    ] = None,
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Bundle a receipt with today's model, and the proof that it descends from the cleaned one."""
    out = out or Path(f"request-{request}")
    Coordinator(folder).export(request, out)
    if as_json:
        return say_json({"bundle": str(out)})
    say(f"Wrote {out}. An auditor runs: rescind-edge verify {out} --key coordinator.pub")


def confirm_and_follow(
    ask: Callable[..., RequestReport], *, dry_run: bool, yes: bool, no_wait: bool, as_json: bool
) -> None:
    preview = ask(dry_run=True)
    if not (dry_run or yes or sys.stdin.isatty()):
        raise InvalidInput("nobody is there to confirm this; add --yes, or look with --dry-run")
    say(_consequences(preview, "would" if dry_run else "will"), aside=as_json or not dry_run)
    if dry_run:
        return say_json(preview) if as_json else None
    if not yes:
        confirm("This cannot be undone. Go on?")
    follow(ask, no_wait=no_wait, as_json=as_json)


def follow(ask: Callable[..., RequestReport], *, no_wait: bool, as_json: bool) -> None:
    with terminal.progress_bar("Forgetting") as show:
        request = ask(wait=not no_wait, on_progress=terminal.request_follower(show))
    if as_json:
        say_json(request)
    elif request.removal:
        describe_removal(request.removal)
        if request.sites:
            say("At each site, before > after:")
            print_sites(request.sites[:MOST_SHOWN], recalls=False)
        say(f"Result: {sum_up(request.removal.strength, request.removal.forgetting_shown)}")
        say(f"Receipt: {request.receipt}")
    else:
        say(f"Request {request.number} is {request.state}; follow it with `rescind requests`")


def _consequences(request: RequestReport, will: str) -> str:
    names, methods = ", ".join(request.subjects), ", then ".join(request.plan)
    if request.scope == "class":
        return (
            f"The class {names} {will} leave the model ({methods}). The coordinator {will} delete "
            "its own rows of that class, and order the devices to wipe theirs."
        )
    if request.scope == "own":
        return (
            f"{names} of the coordinator's own {will} be deleted and leave the model ({methods})."
        )
    sentences = [f"{names} {will} leave the model and the fleet ({methods})."]
    if ordered := [name for name in request.subjects if name not in request.revoked]:
        sentences.append(f"{', '.join(ordered)} {will} be ordered to wipe rows and model.")
    if request.revoked:
        sentences.append(
            f"No order to wipe {will} reach a revoked device, so rows and model {will} stay on "
            f"{', '.join(request.revoked)} until you erase them."
        )
    return " ".join(sentences)
