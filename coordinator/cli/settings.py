"""Commands that reach into gateways: groups, limits, silences and labels."""

from typing import Annotated

from typer import Argument, Option

from coordinator.cli.options import FleetFolder, Names, Url, connect
from coordinator.operations import settings as ops
from coordinator.terminal import print_table
from coordinator.wording import abridged, moment
from edge_sdk.common.cli import options
from edge_sdk.common.cli.options import HERE, AsJson
from edge_sdk.common.cli.program import Commands, group
from edge_sdk.common.cli.shell import say, say_json
from protocol.settings import in_words

_WHO = "For whom"
Devices = Annotated[
    list[str] | None,
    Option("--device", metavar="NAME", help="May be repeated.", rich_help_panel=_WHO),
]
Group = Annotated[
    str | None, Option("--group", metavar="NAME", help="All devices in it.", rich_help_panel=_WHO)
]
Everyone = Annotated[bool, Option("--all", help="The whole fleet.", rich_help_panel=_WHO)]
_ORDERED = "Ordered. A gateway that is away gets it when it is back; see `rescind orders`."


def put_in_group(
    names: Names,
    name: Annotated[str, Option("--name", metavar="GROUP", help="Empty for none.")],
    folder: FleetFolder = HERE,
    url: Url = None,
) -> None:
    """Put devices in a group. Each is in one at most."""
    connect(folder, url).run(ops.Group(names, name))
    say(f"{abridged(names)}: in {f'group {ops.group_name(name)}' if name else 'no group'}")


def limits(
    threads: options.Threads = None,
    rows: options.Rows = None,
    bytes_per_day: options.BytesPerDay = None,
    keep_days: options.KeepDays = None,
    keep_alive: options.KeepAlive = None,
    unset: Annotated[
        list[str] | None, Option(metavar="LIMIT", help="Leave this to the owner again.")
    ] = None,
    devices: Devices = None,
    group: Group = None,
    everyone: Everyone = False,
    folder: FleetFolder = HERE,
    url: Url = None,
) -> None:
    """Set what gateways may use, and how long they keep flows."""
    given = {
        "threads": threads,
        "rows": rows,
        "bytes_per_day": bytes_per_day,
        "keep_days": keep_days,
        "keep_alive": keep_alive,
    }
    changes: dict[str, int | None] = {name.replace("-", "_"): None for name in unset or []}
    changes |= {name: value for name, value in given.items() if value is not None}
    order = ops.SetLimits(changes, devices=devices or [], group=group, everyone=everyone)
    connect(folder, url).run(order)
    say(_ORDERED)


def add_silence(
    address: options.SilencedAddress,
    port: options.SilencedPort = None,
    name: options.SilencedClass = None,
    until: options.SilencedUntil = None,
    devices: Devices = None,
    group: Group = None,
    everyone: Everyone = False,
    folder: FleetFolder = HERE,
    url: Url = None,
) -> None:
    """Have gateways report some flows no more."""
    order = ops.AddSilence(
        address, port, name, until, devices=devices or [], group=group, everyone=everyone
    )
    connect(folder, url).run(order)
    say(_ORDERED)


def remove_silence(
    silence: Annotated[str, Argument(metavar="ID", help="From `rescind orders`.")],
    folder: FleetFolder = HERE,
    url: Url = None,
) -> None:
    """Have them report those flows again."""
    connect(folder, url).run(ops.RemoveSilence(silence))
    say(_ORDERED)


def label(
    finding: Annotated[str, Argument(metavar="ID", help="Of a finding, or of a flow.")],
    device: Annotated[str, Option(metavar="NAME", help="The gateway that reported it.")],
    name: options.TrueClass,
    share: options.Share = False,
    folder: FleetFolder = HERE,
    url: Url = None,
) -> None:
    """Have a gateway store a finding's flows under their right class."""
    connect(folder, url).run(ops.Label(device, finding, name, share))
    say(_ORDERED)


def orders(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Show what was ordered, and who has applied it."""
    found = connect(folder, url).run(ops.ShowOrders())
    if as_json:
        return say_json(found)
    for policy in found.policies:
        say(f"For {policy.scope}: applied by {policy.applied:,}")
        for standing, names in (("Waiting", policy.waiting), ("Refused", policy.refused)):
            if names:
                say(f"  {standing}: {abridged(names)}")
        for name, value in policy.limits.items():
            say(f"  --{name.replace('_', '-')} {value}")
        for silence in policy.silences:
            say(f"  Silence {silence.id}: flows {in_words(silence)}")
    if found.labels:
        lines = ((e.device, e.id, e.label, moment(e.asked), e.outcome) for e in found.labels)
        print_table(("Device", "Finding", "Class", "Asked", "Outcome"), lines)
    elif not found.policies:
        say("Nothing was ordered.")


def acknowledge(
    kind: Annotated[str, Argument(metavar="KIND", help="As `status` gives it in brackets.")],
    subjects: Annotated[
        list[str] | None, Argument(metavar="[NAMES...]", help="Devices or requests; else all.")
    ] = None,
    folder: FleetFolder = HERE,
    url: Url = None,
) -> None:
    """Take a concern off the list, until it comes up anew."""
    connect(folder, url).run(ops.Acknowledge(kind, subjects or []))
    say("Acknowledged.")


COMMANDS: Commands = {
    "group": put_in_group,
    "limits": limits,
    "silence": group(
        "Keep known traffic quiet at gateways.", {"add": add_silence, "remove": remove_silence}
    ),
    "label": label,
    "orders": orders,
    "acknowledge": acknowledge,
}
