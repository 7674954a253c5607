"""The manner of a deletion request: say what would go, ask, and follow it to its receipt."""

import sys
from collections.abc import Callable

import click

from coordinator import terminal
from coordinator.reports import RequestReport
from edge_sdk.cli.shell import say, say_json
from edge_sdk.cli.verify import describe_removal
from protocol.errors import RescindError


def confirm_and_follow(
    ask: Callable[..., RequestReport], *, dry_run: bool, yes: bool, no_wait: bool, as_json: bool
) -> None:
    preview = ask(dry_run=True)
    if not (dry_run or yes or sys.stdin.isatty()):
        raise RescindError("nobody is there to confirm this; add --yes, or look with --dry-run")
    say(_consequences(preview), aside=as_json or not dry_run)
    if dry_run:
        return say_json(preview) if as_json else None
    if not yes:
        click.confirm("This cannot be undone. Go on?", abort=True, err=True)
    follow(ask, no_wait=no_wait, as_json=as_json)


def follow(ask: Callable[..., RequestReport], *, no_wait: bool, as_json: bool) -> None:
    with terminal.progress_bar("Forgetting") as show:
        request = ask(wait=not no_wait, on_progress=terminal.request_follower(show))
    if as_json:
        say_json(request)
    elif request.removal:
        describe_removal(request.removal)
        say(f"Receipt: {request.receipt}")
    else:
        say(f"Request {request.number} is {request.state}; follow it with `rescind requests`")


def _consequences(request: RequestReport) -> str:
    names, methods = ", ".join(request.subjects), ", then ".join(request.plan)
    if request.scope == "class":
        return f"The class {names} leaves the model, and its rows are wiped everywhere ({methods})."
    if request.scope == "own":
        return f"{names} of the coordinator's own: deleted, and out of the model ({methods})."
    return f"{names}: out of the model and the fleet, with rows and model wiped ({methods})."
