"""A table of commands as a typer program: its help pages, its errors and its exit statuses."""

import logging
import signal
import sqlite3
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup

from edge_sdk.common.cli.options import Verbose
from edge_sdk.common.cli.shell import say
from protocol.errors import RescindError
from protocol.release import RELEASE

Commands = Mapping[str, Callable[..., None] | typer.Typer]

_INTERRUPTED = 130  # typer's status after Ctrl-C


def program(about: str, tasks: Mapping[str, Commands]) -> typer.Typer:
    """Its help lists the commands by name, under the task that they serve."""
    app = _typer(about, tasks)
    app.callback()(_common_options)
    return app


def group(about: str, commands: Commands) -> typer.Typer:
    """A command with commands of its own."""
    return _typer(about, {"Commands": commands})


def single(name: str, command: Callable[..., None]) -> typer.Typer:
    """A program that is one command."""
    return _typer("", {"Commands": {name: command}})


def run(app: typer.Typer) -> None:
    """Exit with 0, with 1 after a refusal or an interruption, or with 2 after wrong usage."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as for Ctrl-C
    try:
        app()
    except SystemExit as ended:
        if ended.code != _INTERRUPTED:
            raise
        typer.echo("\nAborted!", err=True)
        sys.exit(1)
    except (RescindError, OSError, sqlite3.DatabaseError) as error:
        if logging.getLogger("rescind").isEnabledFor(logging.DEBUG):
            raise
        say(f"error: {error}", aside=True)
        sys.exit(1)


def _typer(about: str, tasks: Mapping[str, Commands]) -> typer.Typer:
    # With rich, typer would cut long words off, break an error over a box's lines, and read
    # brackets as markup.
    app = typer.Typer(
        cls=_Group,
        help=about,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )
    for task, commands in tasks.items():
        for name, command in commands.items():
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name, rich_help_panel=task)
            else:
                app.command(name, cls=_Command, rich_help_panel=task)(command)
    return app


def _show_version(context: typer.Context, asked: bool) -> None:
    if asked and not context.resilient_parsing:
        say(f"{context.info_name}, version {RELEASE}")
        raise typer.Exit


def _common_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_show_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Each acts through its own callback."""


class _Command(TyperCommand):
    def get_short_help_str(self, limit: int = 0) -> str:
        return _summary(self.help)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (p for p in self.params if isinstance(p, TyperArgument) and not p.hidden)
        return ["[OPTIONS]", *(argument.human_readable_name for argument in arguments)]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                usual = "Arguments" if isinstance(parameter, TyperArgument) else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(row)
        _write(formatter, sections)


class _Group(TyperGroup):
    def get_short_help_str(self, limit: int = 0) -> str:
        return _summary(self.help)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        sections = defaultdict(list)
        width = max(map(len, self.commands))
        for name, command in self.commands.items():
            assert isinstance(command, _Command | _Group)
            row = name.ljust(width), command.get_short_help_str()
            sections[str(command.rich_help_panel)].append(row)
        _write(formatter, sections)


def _summary(about: str | None) -> str:
    """The first paragraph, whole."""
    return " ".join((about or "").partition("\n\n")[0].split())


def _write(formatter: Any, sections: Mapping[str, list[tuple[str, str]]]) -> None:
    for heading, rows in sections.items():
        with formatter.section(heading):
            formatter.write_dl(rows)
