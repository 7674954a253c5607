"""Commands that change what the coordinator itself knows: its rows, its classes and its budget."""

from functools import partial
from pathlib import Path
from typing import Any

import click

from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.cli.asking import confirm_and_follow
from coordinator.terminal import print_table
from edge_sdk.common.cli import shell
from edge_sdk.common.cli.shell import PATH, json_option, say, say_json


@click.group()
def data() -> None:
    """Change the coordinator's own rows. No device's removal covers them."""


@data.command("add")
@click.argument("files", nargs=-1, required=True, type=PATH)
@shell.labelling_options
@shell.again_option
@options.folder_option
@json_option
def add_rows(
    files: tuple[Path, ...], skip_bad_rows: bool, folder: Path, as_json: bool, **labelling: Any
) -> None:
    """Store labelled flows for the next training run, and for judging models."""
    take = partial(Coordinator(folder).add_rows, **labelling)
    shell.add_files(files, take, skip_bad_rows, as_json)


@data.command("remove")
@click.argument("file", type=PATH)
@options.asking_options
def remove_rows(file: Path, folder: Path, **manner: bool) -> None:
    """Delete the flows in FILE, and retrain without them. This cannot be undone."""
    confirm_and_follow(partial(Coordinator(folder).remove_rows, file), **manner)


@click.group()
def classes() -> None:
    """List the classes, or add one."""


@classes.command("list")
@options.folder_option
@json_option
def list_classes(folder: Path, as_json: bool) -> None:
    """Show each class, with its recall on the validation rows."""
    found = Coordinator(folder).classes()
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


@classes.command("add")
@click.argument("name")
@click.option("--benign", is_flag=True, help="Its flows raise no alert.")
@options.folder_option
@json_option
def add_class(name: str, benign: bool, folder: Path, as_json: bool) -> None:
    """Make room in the model for a new class."""
    model = Coordinator(folder).add_class(name, benign=benign)
    if as_json:
        return say_json(model)
    say(f"Model {model.version} has {model.cause}. Add rows of it, then `rescind train`.")


@click.command("false-alarms")
@click.argument("percent")
@options.folder_option
@json_option
def false_alarms(percent: str, folder: Path, as_json: bool) -> None:
    """Let this PERCENT of benign flows raise an alert. With `off`, the likeliest class decides."""
    try:
        budget = None if percent.lower() == "off" else float(percent.removesuffix("%"))
    except ValueError:
        raise click.BadParameter(
            "write a number with a decimal point, such as 0.5, or off"
        ) from None
    model = Coordinator(folder).limit_false_alarms(budget)
    if as_json:
        return say_json(model)
    say(
        f"Model {model.version}: on the validation rows, {model.false_alarms:.2f}% false alarms "
        f"and {model.detected:.1f}% of attacks detected"
    )
