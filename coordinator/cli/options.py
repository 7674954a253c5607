"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

from edge_sdk.common.cli import shell
from edge_sdk.common.storage.files import read_bounded
from protocol.errors import InvalidInput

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
password_option = click.option(
    "--broker-password-file",
    "broker_password",
    type=shell.PATH,
    callback=lambda _, __, path: _password_in(path) if path else "",
    help="Holds the password at a broker that someone else runs.",
)
method_option = click.option(
    "--method", default="auto", show_default=True, help="The method to try first."
)
no_wait_option = click.option("--no-wait", is_flag=True, help="Queue the work and return.")


def asking_options(command: Command) -> Command:
    """Of a command that files a deletion request."""
    dry_run = click.option("--dry-run", is_flag=True, help="Only say what would go.")
    yes = click.option("--yes", is_flag=True, help="Do not ask.")
    return dry_run(yes(no_wait_option(folder_option(shell.json_option(command)))))


def _password_in(path: Path) -> str:
    password = read_bounded(path, 2**16).decode("utf-8-sig", "replace").rstrip("\r\n")
    if not password or not password.isprintable() or "\ufffd" in password:
        raise InvalidInput(f"{path} must hold the password alone, as one line of UTF-8")
    return password


def comma_separated(_: click.Context, __: click.Parameter, text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def renamings(_: click.Context, __: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    parts = [pair.rpartition("=") for pair in pairs]
    if not all(sign and new.strip() for _, sign, new in parts):
        raise click.BadParameter("write it as OLD=NEW")
    return {old: new for old, _, new in parts}
