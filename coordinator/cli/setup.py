"""Commands that create a fleet, and let devices and people in."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from coordinator.api import Coordinator
from coordinator.cli import options
from coordinator.cli.serve import serve
from coordinator.demo import script
from coordinator.demo.outcome import describe
from coordinator.extras import require_extra
from coordinator.fleet.embedded_broker import EMBEDDED
from coordinator.fleet.pki import broker_files
from coordinator.operations import setup as ops
from coordinator.operations.looking import ListDevices
from coordinator.store.tokens import Role
from coordinator.terminal import print_table, progress_bar
from coordinator.wording import abridged, moment
from edge_sdk.common.cli.options import ALERTS, HERE, AsJson, path_argument, path_option
from edge_sdk.common.cli.program import Commands, group
from edge_sdk.common.cli.shell import say, say_json, tell

_DATA, _BROKER = "Data", "Broker"  # headings in the help
Name = Annotated[str, Argument(metavar="NAME", help="Who or what holds it.")]


def _about_data(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=_DATA)


def _about_broker(metavar: str, help: str) -> Any:
    return Option(metavar=metavar, help=help, rich_help_panel=_BROKER)


def demo(
    data: Annotated[
        Path | None, path_option(help="Labelled flows.  [default: synthetic ones]")
    ] = None,
    devices: Annotated[
        int, Option(min=3, max=50, metavar="N", help="How many gateways to run.")
    ] = 6,
    folder: Annotated[
        Path | None, path_option("--dir", help="A new folder.  [default: rescind-demo]")
    ] = None,
    model: options.Model = "edge",
    broker: Annotated[str, Option(metavar="ADDRESS", help="Or mqtt://127.0.0.1:PORT.")] = EMBEDDED,
    compute: options.Compute = "auto",
    console: Annotated[
        bool, Option("--console", help="Then leave the fleet running, in the console.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Train a fleet on this machine, remove devices and a class, and prove it."""
    require_extra()
    demo = script.played(data, folder, devices=devices, model=model, broker=broker, compute=compute)
    with demo as (outcome, coordinator):
        (say_json if as_json else describe)(outcome)
        if console:
            script.leave_in_the_console(outcome, coordinator, compute)


def init(
    context: typer.Context,
    folder: Annotated[Path, path_argument("FOLDER", "A new folder, for all of the fleet's state.")],
    data: Annotated[
        list[Path] | None,
        path_option(
            help="The coordinator's own labelled flows: a file or a folder.", rich_help_panel=_DATA
        ),
    ] = None,
    classes: Annotated[
        str, _about_data("A,B", "Attack classes that the devices hold. Benign is implied.")
    ] = "",
    label: Annotated[str | None, _about_data("COLUMN", "The column that holds the class.")] = None,
    benign: Annotated[str, _about_data("A,B", "Harmless classes.")] = "",
    rare: Annotated[str, _about_data("A,B", "Classes to protect.")] = "",
    columns: Annotated[str, _about_data("A,B", "The columns of files without a header.")] = "",
    drop: Annotated[str, _about_data("A,B", "Columns to leave out.")] = "",
    alerts: Annotated[list[Path] | None, path_option(help=ALERTS, rich_help_panel=_DATA)] = None,
    rename: Annotated[
        list[str] | None, _about_data("OLD=NEW", "Read one label as another, on the devices too.")
    ] = None,
    broker: Annotated[
        str | None,
        _about_broker(
            "ADDRESS",
            "The address at which devices reach it, or `embedded` for a trial on one machine.  "
            "[default: mqtts://THIS-HOST:8883]",
        ),
    ] = None,
    broker_ca: options.BrokerCa = None,
    broker_user: options.BrokerUser = "",
    broker_password_file: options.PasswordFile = None,
    allow_plain_tcp: options.AllowPlainTcp = False,
    topic_prefix: Annotated[
        str, _about_broker("TEXT", "What the fleet's topics begin with.")
    ] = "rescind",
    model: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{options.MODELS}  [default: forest, or edge for arrays]"),
    ] = None,
    compute: options.Compute = "auto",
    as_json: AsJson = False,
) -> None:
    """Create a fleet, from labelled flows or from the names of its classes."""
    if not (data or _split(classes)):
        context.fail("give --classes A,B for a fleet of sensors, or --data with labelled flows")
    with progress_bar("Fitting the first model") as show:
        status = Coordinator.create(
            folder,
            data or (),
            classes=_split(classes),
            label=label,
            benign=_split(benign),
            rare=_split(rare),
            columns=_split(columns),
            drop=_split(drop),
            alerts=alerts or (),
            rename=_renamings(rename or []),
            model=model,
            broker=broker,
            broker_ca=broker_ca,
            broker_user=broker_user,
            broker_password=options.password_in(broker_password_file),
            allow_plain_tcp=allow_plain_tcp,
            topic_prefix=topic_prefix,
            compute=compute,
            on_progress=show,
        ).status()
    if as_json:
        return say_json(status)
    say(f"Data: {status.data}")
    say(f"Features: {', '.join(status.features)}")
    for column, reason in status.dropped_columns.items():
        say(f"Dropped {column!r}: {reason}")
    for column in status.telling_columns:
        say(
            f"WARNING: {column!r} alone tells attacks from benign flows. If it gives the label "
            "away, start again and name it in --drop."
        )
    say(f"Classes: {', '.join(status.classes)} (benign: {', '.join(status.benign_classes)})")
    if status.rare_classes:
        say(f"Rare: {', '.join(status.rare_classes)}")
    if status.model.is_validated:
        say(f"Model {status.model.version}: validation macro-F1 {status.model.macro_f1:.1f}")
    if status.model_advice:
        say(status.model_advice)
    say(f"Devices will connect to {status.broker}")
    if (configuration := folder / broker_files.FOLDER / broker_files.CONFIGURATION).exists():
        say(f"Start the broker: mosquitto -c {shlex.quote(str(configuration))}")
    say(f"Next: rescind enroll NAME --dir {folder}, and rescind serve --dir {folder}")


def enroll(
    names: options.Names,
    replace: Annotated[
        bool, Option("--replace", help="For a device that has lost its keys.")
    ] = False,
    into_group: Annotated[str, Option("--group", metavar="NAME", help="Put them in it.")] = "",
    folder: options.FleetFolder = HERE,
    url: options.Url = None,
    as_json: AsJson = False,
    broker_user: Annotated[
        str, _about_broker("NAME", "The device's login.  [default: its name]")
    ] = "",
    broker_password_file: options.PasswordFile = None,
) -> None:
    """Write NAME.ticket, with which that device can join once, within a week."""
    fleet, password = options.connect(folder, url), options.password_in(broker_password_file)
    invited = [d.name for d in fleet.every(ListDevices) if d.ticket_until and d.name in names]
    command = ops.Enroll(names, replace, broker_user, password, into_group)
    tickets = list(map(str, ops.write_tickets(fleet.run, command, Path())))
    if invited:
        say(f"WARNING: the earlier ticket of {abridged(invited)} no longer works.", aside=True)
    if as_json:
        return say_json({"tickets": tickets})
    for ticket in tickets:
        say(f"Wrote {ticket}. Keep it secret; on the device run: rescind-edge join {ticket}")


def revoke(
    names: options.Names,
    folder: options.FleetFolder = HERE,
    url: options.Url = None,
    as_json: AsJson = False,
) -> None:
    """Shut devices out, at once. `enroll --replace` lets one back in with new keys."""
    options.connect(folder, url).run(ops.Revoke(names))
    tell(
        as_json,
        {"revoked": names},
        f"Revoked {', '.join(names)}. What the model learned there stays until `rescind forget`.",
    )


def acl(folder: options.FleetFolder = HERE, url: options.Url = None) -> None:
    """Print who may read and write which topics, for the broker's administrator."""
    typer.echo(options.connect(folder, url).run(ops.ShowAcl()), nl=False)


def _split(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def _renamings(pairs: list[str]) -> dict[str, str]:
    parts = [pair.rpartition("=") for pair in pairs]
    if not all(sign and new.strip() for _, sign, new in parts):
        raise typer.BadParameter("write it as OLD=NEW", param_hint="'--rename'")
    return {old: new for old, _, new in parts}


def add_token(
    name: Name,
    role: Annotated[Role, Option(help="A viewer only looks.")],
    groups: Annotated[
        list[str] | None, Option("--group", metavar="NAME", help="Confine it to this group.")
    ] = None,
    folder: options.FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Print a new token, once. Only its hash is stored."""
    token = options.connect(folder).run(ops.AddToken(name, role, groups or []))
    if as_json:
        return say_json({"token": token})
    say(token)
    say(
        f"It is not shown again. Sign in with it, or put it in {options.TOKEN_VARIABLE}.",
        aside=True,
    )


def list_tokens(folder: options.FleetFolder = HERE, as_json: AsJson = False) -> None:
    """List the tokens' names and roles."""
    tokens = options.connect(folder).run(ops.ListTokens())
    if as_json:
        return say_json(tokens)
    lines = ((t.name, t.role, ", ".join(t.groups) or "all", moment(t.added)) for t in tokens)
    print_table(("Name", "Role", "Groups", "Added"), lines)


def revoke_token(name: Name, folder: options.FleetFolder = HERE, as_json: AsJson = False) -> None:
    """End a token, and every session that began with it, at once."""
    options.connect(folder).run(ops.RevokeToken(name))
    tell(as_json, {"revoked": name}, f"Revoked the token {name}")


COMMANDS: Commands = {
    "demo": demo,
    "init": init,
    "enroll": enroll,
    "revoke": revoke,
    "acl": acl,
    "serve": serve,
    "token": group(
        "Let people and scripts use the console and the HTTP API.",
        {"add": add_token, "list": list_tokens, "revoke": revoke_token},
    ),
}
