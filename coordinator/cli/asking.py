"""The manner of a deletion request: say what would go, ask, and follow it to its receipt."""

import sys
from collections.abc import Callable

import click

from coordinator import terminal
from coordinator.reports import RequestReport
from edge_sdk.common.cli.shell import say, say_json
from edge_sdk.common.cli.verify import describe_removal
from protocol.errors import InvalidInput
from protocol.receipts.statement import sum_up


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
        click.confirm("This cannot be undone. Go on?", abort=True, err=True)
    follow(ask, no_wait=no_wait, as_json=as_json)


def follow(ask: Callable[..., RequestReport], *, no_wait: bool, as_json: bool) -> None:
    with terminal.progress_bar("Forgetting") as show:
        request = ask(wait=not no_wait, on_progress=terminal.request_follower(show))
    if as_json:
        say_json(request)
    elif request.removal:
        describe_removal(request.removal)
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
