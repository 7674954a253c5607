"""The options that several commands take, and the way from them to a fleet."""

import os
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from coordinator.operations.executor import Executor, Runner
from coordinator.store.changes import Author
from edge_sdk.common.cli.options import path_option
from edge_sdk.common.storage.files import read_text
from protocol.errors import InvalidInput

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
BrokerCa = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="For someone else's broker: its CA as a PEM file, or `system`.",
        rich_help_panel="Broker",
    ),
]
BrokerUser = Annotated[
    str, Option(metavar="NAME", help="The coordinator's login there.", rich_help_panel="Broker")
]
PasswordFile = Annotated[
    Path | None,
    path_option(
        help="Holds the password at a broker that someone else runs.", rich_help_panel="Broker"
    ),
]
AllowPlainTcp = Annotated[
    bool,
    Option(
        "--allow-plain-tcp", help="Accept a remote broker without TLS.", rich_help_panel="Broker"
    ),
]


def password_in(path: Path | None) -> str:
    if path is None:
        return ""
    password = read_text(path, 2**16).rstrip("\r\n")
    if not password or not password.isprintable() or "\ufffd" in password:
        raise InvalidInput(f"{path} must hold the password alone, as one line of UTF-8")
    return password


def connect(folder: Path, url: str | None = None, compute: str = "auto") -> Runner:
    """The fleet in the folder, or with --url the server that has it."""
    if url is None:
        return Executor.open(folder, Author.owner("shell"), compute)
    from coordinator.client import Client  # httpx would slow every other command's start

    if not (token := os.environ.get(TOKEN_VARIABLE, "").strip()):
        raise InvalidInput(
            f"--url needs a token in {TOKEN_VARIABLE}; `rescind token add` makes one"
        )
    return Client(url, token)
