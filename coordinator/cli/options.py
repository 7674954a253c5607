"""Options that several commands share."""

import click

from coordinator.comms.embedded import EMBEDDED
from edge_sdk.cli import shell

FOLDER_VARIABLE = "RESCIND_DIR"

folder_option = shell.folder_option(FOLDER_VARIABLE, "fleet")
compute_option = click.option(
    "--compute",
    type=click.Choice(["auto", "cpu", "cuda"]),
    default="auto",
    show_default=True,
    help="Where the coordinator's own training steps run.",
)
model_option = click.option("--model", default="edge", show_default=True, help="The network.")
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
