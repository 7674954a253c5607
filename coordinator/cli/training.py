"""Commands that improve the model: training, and its rows, classes and false alarms."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from coordinator import terminal
from coordinator.cli.looking import classes
from coordinator.cli.options import MODELS, FleetFolder, NoWait, Url, connect
from coordinator.cli.removal import remove_rows
from coordinator.operations import training as ops
from coordinator.operations.executor import Runner
from coordinator.operations.looking import Status
from coordinator.operations.uploads import Local, Upload
from coordinator.terminal import MOST_SHOWN, describe_evaluation
from edge_sdk.common.cli import shell
from edge_sdk.common.cli.options import (
    HERE,
    Again,
    Alerts,
    AsJson,
    Dates,
    FlowFiles,
    Label,
    Relabel,
    SkipBadRows,
    TimeZone,
)
from edge_sdk.common.cli.program import Commands, group
from edge_sdk.common.cli.shell import say, say_json, tell
from edge_sdk.common.readers.admission import Added

Rounds = Annotated[
    int | None,
    Option(min=1, metavar="N", help="For a network.  [default: 50 for edge, and else 30]"),
]
Hold = Annotated[bool, Option("--hold", help="Keep the model back for `promote` or `discard`.")]


def train(
    rounds: Rounds = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from the base, with an empty ledger.")
    ] = False,
    hold: Hold = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Train on the devices that are online, and release the model unless it is worse."""
    _follow_run(
        connect(folder, url), ops.Train(from_scratch, rounds=rounds, hold=hold), no_wait, as_json
    )


def schedule(
    context: typer.Context,
    every: Annotated[
        str | None, Option(metavar="PERIOD", help="Such as 30m, 24h or 7d, from now on.")
    ] = None,
    off: Annotated[bool, Option("--off", help="End the schedule.")] = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Train through the gate at fixed times, if there are new rows. Alone, show the schedule."""
    if off and every is not None:
        context.fail("give --every or --off, not both")
    fleet = connect(folder, url)
    is_change = off or every is not None
    kept = fleet.run(ops.Schedule(every)) if is_change else fleet.run(Status()).schedule
    tell(as_json, {"schedule": kept}, kept.in_words() if kept else "Nothing is scheduled")


def switch(
    model: Annotated[str, Option(metavar="NAME", help=MODELS)],
    rounds: Rounds = None,
    hold: Hold = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Train another model. The present one serves until that passes the gate."""
    _follow_run(connect(folder, url), ops.Switch(model, rounds=rounds, hold=hold), no_wait, as_json)


def evaluate(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Have each site judge the model in service, and the held one, on its held-back rows."""
    fleet = connect(folder, url)
    if not fleet.run(Status()).serving:
        say("Nobody serves the fleet, so the sites cannot be asked now.", aside=True)
    found = fleet.run(ops.Evaluate())
    if as_json:
        return say_json(found)
    describe_evaluation(found, in_full=True)


def promote(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Put the held model in service."""
    model = connect(folder, url).run(ops.Promote())
    tell(as_json, model, f"Model {model.version}, from {model.cause}, is in service")


def discard(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Delete the held model."""
    run = connect(folder, url).run(ops.Discard())
    tell(as_json, run, f"The model of run {run.number} is discarded")


def rollback(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Undo the last training run, unless a removal has followed it."""
    model = connect(folder, url).run(ops.Rollback())
    if as_json:
        return say_json(model)
    figure = f": validation macro-F1 {model.macro_f1:.1f}" if model.is_validated else ""
    say(f"Model {model.version} is a {model.cause}{figure}")


def add_rows(
    files: FlowFiles,
    label: Label = None,
    alerts: Alerts = None,
    skip_bad_rows: SkipBadRows = False,
    again: Again = False,
    relabel: Relabel = False,
    check_only: Annotated[
        bool, Option("--check-only", help="Keep them only as attacks that no run may lose.")
    ] = False,
    time_zone: TimeZone = None,
    dates: Dates = None,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Store labelled flows for the next training run, and for judging models."""
    fleet, signatures = connect(folder, url), list[Upload](map(Local.of, alerts or []))

    def add(file: Path, may_relabel: bool) -> Added:
        rows = ops.AddRows(
            Local.of(file),
            label,
            signatures,
            skip_bad_rows,
            again,
            time_zone,
            dates,
            may_relabel,
            check_only,
        )
        answer = fleet.run(rows)
        for problem in answer.bad_rows:
            say(f"skipped {file}, {problem}", aside=True)
        return answer.added

    shell.add_files(files, add, relabel, as_json)


def add_class(
    name: Annotated[str, Argument(metavar="NAME", help="The label that its flows have.")],
    benign: Annotated[bool, Option("--benign", help="Its flows raise no alert.")] = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Make room in the model for a new class."""
    model = connect(folder, url).run(ops.AddClass(name, benign))
    tell(
        as_json,
        model,
        f"Model {model.version} has {model.cause}. Add rows of it, then `rescind train`.",
    )


def false_alarms(
    percent: Annotated[str, Argument(metavar="PERCENT", help="A number such as 0.5, or off.")],
    from_sites: Annotated[
        bool, Option("--from-sites", help="Keep it on the benign rows that the sites hold back.")
    ] = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Let this PERCENT of benign flows raise an alert. With `off`, the likeliest class decides."""
    try:
        budget = None if percent.lower() == "off" else float(percent.removesuffix("%"))
    except ValueError:
        raise typer.BadParameter(
            "write a number with a decimal point, such as 0.5, or off"
        ) from None
    model = connect(folder, url).run(ops.LimitFalseAlarms(budget, from_sites))
    if as_json:
        return say_json(model)
    if not model.is_validated:
        return say(f"Model {model.version} has {model.cause}")
    say(
        f"Model {model.version}: on the validation rows, {model.false_alarms:.2f}% false alarms "
        f"and {model.detected:.1f}% of attacks detected"
    )


def _follow_run(fleet: Runner, command: ops.Training, no_wait: bool, as_json: bool) -> None:
    with terminal.progress_bar("Training") as show:
        run = fleet.complete(command, not no_wait, terminal.run_follower(show))
    for warning in run.warnings:
        say(warning, aside=True)
    if as_json:
        return say_json(run)
    say(": ".join(filter(None, (f"Run {run.number} is {run.state}", run.note))))
    if any(run.curve):
        say(f"On the coordinator's rows, validation macro-F1 {run.curve[-1]:.1f}")
    if run.curve and (status := fleet.run(Status())).evaluation:
        describe_evaluation(status.evaluation, in_full=False)
        for notice in status.warnings[:MOST_SHOWN]:
            say(f"WARNING: {notice.text}")
    if run.state == "held":
        say("Next: `rescind promote` or `rescind discard`")


COMMANDS: Commands = {
    "train": train,
    "schedule": schedule,
    "evaluate": evaluate,
    "promote": promote,
    "discard": discard,
    "switch": switch,
    "rollback": rollback,
    "false-alarms": false_alarms,
    "data": group(
        "Change the coordinator's own rows. No device's removal covers them.",
        {"add": add_rows, "remove": remove_rows},
    ),
    "classes": group("List the classes, or add one.", {"list": classes, "add": add_class}),
}
