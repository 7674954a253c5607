"""Options that several of the coordinator's commands take."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from edge_sdk.common.cli.options import path_option

FLEET_VARIABLE = "RESCIND_DIR"
FleetFolder = Annotated[
    Path, path_option("--dir", envvar=FLEET_VARIABLE, help="The fleet's folder.")
]
TOKEN_VARIABLE = "RESCIND_TOKEN"
Url = Annotated[
    str | None,
    Option(
        "--url", metavar="URL", help=f"Use this server, with {TOKEN_VARIABLE}, and not a folder."
    ),
]
Compute = Annotated[
    Literal["auto", "cpu", "cuda"], Option(help="Where the coordinator's own training steps run.")
]
MODELS = "forest, edge, exact, paper, cnn, or your own as package.module:factory."
Model = Annotated[str, Option(metavar="NAME", help=MODELS)]
Names = Annotated[list[str], Argument(metavar="NAMES...", help="The devices.")]
NoWait = Annotated[bool, Option("--no-wait", help="Queue the work and return.")]
