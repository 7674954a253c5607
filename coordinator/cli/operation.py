"""Commands that change the model."""

import logging
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.reports import RequestReport
from edge_sdk.cli import logs
from edge_sdk.cli.shell import json_option, say, say_json
from edge_sdk.cli.verify import describe_removal
from protocol.errors import RescindError


@click.command()
@options.folder_option
@options.compute_option
@options.choice_option(
    "--withdrawal-method",
    ["auto", "arfu", "feddam", "subtract", "retrain"],
    "The method to try first when a device withdraws.",
)
@options.choice_option(
    "--arfu-profile",
    ["calibrated", "paper"],
    "The settings of arfu. As published, it fails on most real flows.",
)
@options.choice_option(
    "--feddam-profile",
    ["calibrated", "paper"],
    "The settings of feddam. As published, it may call a forgotten attack benign.",
)
@options.choice_option(
    "--feddam-aggregation", ["fedavg", "fedprox", "fednova"], "How feddam merges its updates."
)
@click.option(
    "--metrics-port", type=click.IntRange(1, 65535), help="Serve /metrics and /health on 127.0.0.1."
)
@logs.format_option
def serve(folder: Path, log_format: str, **settings: Any) -> None:
    """Answer devices and do the queued work, until stopped."""
    logs.start(log_format)
    coordinator = Coordinator(folder, **settings)
    with suppress(KeyboardInterrupt), coordinator:
        status = coordinator.status()
        logging.getLogger("rescind").info(
            "Serving fleet %s through %s", status.fleet, status.broker
        )
        coordinator.wait()


@click.command()
@click.option("--rounds", type=click.IntRange(1), help="[default: 30]")
@click.option("--from-scratch", is_flag=True, help="Start from the base, with an empty ledger.")
@options.no_wait_option
@options.folder_option
@json_option
def train(
    rounds: int | None, from_scratch: bool, no_wait: bool, folder: Path, as_json: bool
) -> None:
    """Train on the devices that are online, and release the model unless it is worse."""
    coordinator = Coordinator(folder)
    with terminal.progress_bar("Training") as show:
        run = coordinator.train(
            rounds=rounds,
            from_scratch=from_scratch,
            wait=not no_wait,
            on_progress=terminal.run_follower(show),
        )
    if as_json:
        return say_json(run)
    result = f": {run.note}, validation macro-F1 {run.curve[-1]:.1f}" if run.curve else ""
    say(f"Run {run.number} is {run.state}{result}")


@click.command()
@click.option("--device", "devices", multiple=True, metavar="NAME...", help="Devices to remove.")
@click.argument("more_devices", nargs=-1, metavar="")
@click.option("--class", "label", metavar="NAME", help="A class to forget.")
@click.option("--compromised", is_flag=True, help="Also revoke the devices, at once.")
@click.option("--strict", is_flag=True, help="Escalate unless forgetting can be shown.")
@click.option("--dry-run", is_flag=True, help="Only say what would go.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@options.method_option
@options.no_wait_option
@options.folder_option
@json_option
def forget(
    devices: tuple[str, ...],
    more_devices: tuple[str, ...],
    label: str | None,
    compromised: bool,
    strict: bool,
    dry_run: bool,
    yes: bool,
    method: str,
    no_wait: bool,
    folder: Path,
    as_json: bool,
) -> None:
    """Take devices or a class out of the model. This cannot be undone."""
    if bool(devices) == (label is not None) or (more_devices and not devices):
        raise click.UsageError("give either --device NAME... or --class NAME")
    ask = partial(
        Coordinator(folder).forget,
        devices=devices + more_devices,
        label=label,
        method=method,
        compromised=compromised,
        strict=strict,
    )
    preview = ask(dry_run=True)
    if not (dry_run or yes or sys.stdin.isatty()):
        raise RescindError("nobody is there to confirm this; add --yes, or look with --dry-run")
    say(_consequences(preview), aside=as_json or not dry_run)
    if dry_run:
        return say_json(preview) if as_json else None
    if not yes:
        click.confirm("This cannot be undone. Go on?", abort=True, err=True)
    with terminal.progress_bar("Forgetting") as show:
        request = ask(wait=not no_wait, on_progress=terminal.request_follower(show))
    (say_json if as_json else _describe)(request)


@click.command()
@click.argument("request", type=int)
@options.method_option
@options.no_wait_option
@options.folder_option
@json_option
def retry(request: int, method: str, no_wait: bool, folder: Path, as_json: bool) -> None:
    """Try a failed request again."""
    coordinator = Coordinator(folder)
    with terminal.progress_bar("Forgetting") as show:
        report = coordinator.retry(
            request, method=method, wait=not no_wait, on_progress=terminal.request_follower(show)
        )
    (say_json if as_json else _describe)(report)


@click.command()
@options.folder_option
@json_option
def rollback(folder: Path, as_json: bool) -> None:
    """Undo the last training run, unless a removal has followed it."""
    model = Coordinator(folder).rollback()
    if as_json:
        return say_json(model)
    say(f"Model {model.version} is a {model.cause}: validation macro-F1 {model.macro_f1:.1f}")


def _consequences(request: RequestReport) -> str:
    names, methods = ", ".join(request.subjects), ", then ".join(request.plan)
    if request.scope == "class":
        return f"The class {names} leaves the model, and its rows are wiped everywhere ({methods})."
    return f"{names}: out of the model and the fleet, with rows and model wiped ({methods})."


def _describe(request: RequestReport) -> None:
    if request.removal is None:
        return say(
            f"Request {request.number} is {request.state}; follow it with `rescind requests`"
        )
    describe_removal(request.removal)
    say(f"Receipt: {request.receipt}")
