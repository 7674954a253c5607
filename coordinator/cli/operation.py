"""Commands that change the model."""

import logging
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.cli.asking import confirm_and_follow, follow
from edge_sdk.common.cli import logs
from edge_sdk.common.cli.shell import json_option, say, say_json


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
@options.method_option
@options.asking_options
def forget(
    devices: tuple[str, ...],
    more_devices: tuple[str, ...],
    label: str | None,
    compromised: bool,
    strict: bool,
    method: str,
    folder: Path,
    **manner: bool,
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
    confirm_and_follow(ask, **manner)


@click.command()
@click.argument("request", type=int)
@options.method_option
@options.no_wait_option
@options.folder_option
@json_option
def retry(request: int, method: str, no_wait: bool, folder: Path, as_json: bool) -> None:
    """Try a failed request again, or with --method retrain make an approximate one exact."""
    ask = partial(Coordinator(folder).retry, request, method=method)
    follow(ask, no_wait=no_wait, as_json=as_json)


@click.command()
@options.folder_option
@json_option
def rollback(folder: Path, as_json: bool) -> None:
    """Undo the last training run, unless a removal has followed it."""
    model = Coordinator(folder).rollback()
    if as_json:
        return say_json(model)
    say(f"Model {model.version} is a {model.cause}: validation macro-F1 {model.macro_f1:.1f}")
