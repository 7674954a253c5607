"""Commands about who may use the fleet over HTTP, and who has changed it."""

from typing import Annotated

from typer import Argument, Option

from coordinator.access.changes import ChangeLog
from coordinator.access.issuing import end_token, new_token
from coordinator.access.tokens import Role, Tokens
from coordinator.cli.options import TOKEN_VARIABLE, FleetFolder, Url
from coordinator.cli.reach import remote
from coordinator.http.bodies import LARGEST_PAGE
from coordinator.store.folder import Store
from coordinator.terminal import print_table
from edge_sdk.common.cli.options import HERE, AsJson
from edge_sdk.common.cli.shell import say, say_json

Name = Annotated[str, Argument(metavar="NAME", help="Who or what holds it.")]


def add_token(
    name: Name,
    role: Annotated[Role, Option(help="A viewer only looks.")],
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Print a new token, once. Only its hash is stored."""
    token = new_token(folder, name, role)
    if as_json:
        return say_json({"token": token})
    say(token)
    say(f"It is not shown again. Sign in with it, or put it in {TOKEN_VARIABLE}.", aside=True)


def list_tokens(folder: FleetFolder = HERE, as_json: AsJson = False) -> None:
    """List the tokens' names and roles."""
    tokens = Tokens(Store(folder).database).values()
    if as_json:
        return say_json(tokens)
    print_table(
        ("Name", "Role", "Added"),
        ((t.name, t.role, f"{t.added:%Y-%m-%d %H:%M} UTC") for t in tokens),
    )


def revoke_token(name: Name, folder: FleetFolder = HERE, as_json: AsJson = False) -> None:
    """End a token, and every session that began with it, at once."""
    end_token(folder, name)
    if as_json:
        return say_json({"revoked": name})
    say(f"Revoked the token {name}")


def changes(
    last: Annotated[
        int, Option(min=1, max=LARGEST_PAGE, metavar="N", help="How many to show.")
    ] = 50,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show who changed what, the newest first."""
    if url is None:
        found = ChangeLog(Store(folder).database).latest(0, last)
    else:
        found = remote(url).call("changes", limit=last).items
    if as_json:
        return say_json(found)
    print_table(
        ("Change", "Made", "By", "Action", "Details"),
        (
            (
                each.number,
                f"{each.made:%Y-%m-%d %H:%M:%S} UTC",
                f"{each.author.name} ({each.author.role}, {each.author.by})",
                each.action + f" ({each.outcome})" * (each.outcome != "done"),
                each.in_words(),
            )
            for each in found
        ),
    )
