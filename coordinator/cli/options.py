"""Options that several commands share."""

from collections.abc import Callable
from typing import TypeVar

import click

from coordinator.comms.embedded import EMBEDDED
from edge_sdk.cli import shell

Command = TypeVar("Command", bound=Callable[..., object])

FOLDER_VARIABLE = "RESCIND_DIR"


def choice_option(name: str, choices: list[str], about: str) -> Callable[[Command], Command]:
    """The first choice is the default."""
    return click.option(
        name, type=click.Choice(choices), default=choices[0], show_default=True, help=about
    )


folder_option = shell.folder_option(FOLDER_VARIABLE, "fleet")
compute_option = choice_option(
    "--compute", ["auto", "cpu", "cuda"], "Where the coordinator's own training steps run."
)
model_option = click.option(
    "--model",
    default="edge",
    show_default=True,
    help="edge, exact, paper, cnn, or your own as package.module:factory.",
)
broker_option = click.option(
    "--broker",
    default=EMBEDDED,
    show_default=True,
    help="mqtt://HOST:PORT. The embedded broker serves this machine only.",
)
method_option = click.option(
    "--method", default="auto", show_default=True, help="The method to try first."
)
no_wait_option = click.option("--no-wait", is_flag=True, help="Queue the work and return.")


def comma_separated(_: click.Context, __: click.Parameter, text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]
