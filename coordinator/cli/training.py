"""Commands that improve the model: training, and its rows, classes and false alarms."""

from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli.options import FleetFolder, NoWait
from edge_sdk.common.cli import shell
from edge_sdk.common.cli.options import HERE, Again, Alerts, AsJson, FlowFiles, Label, SkipBadRows
from edge_sdk.common.cli.shell import say, say_json


def train(
    rounds: Annotated[
        int | None, Option(min=1, metavar="N", help="Rounds of federated averaging.  [default: 30]")
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from the base, with an empty ledger.")
    ] = False,
    no_wait: NoWait = False,
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Train on the devices that are online, and release the model unless it is worse."""
    coordinator = Coordinator(folder)
    with terminal.progress_bar("Training") as show:
        run = coordinator.train(
            rounds=rounds,
            from_scratch=from_scratch,
            wait=not no_wait,
            on_progress=terminal.run_follower(show),
        )
    if as_json:
        return say_json(run)
    result = f": {run.note}, validation macro-F1 {run.curve[-1]:.1f}" if run.curve else ""
    say(f"Run {run.number} is {run.state}{result}")


def rollback(folder: FleetFolder = HERE, as_json: AsJson = False) -> None:
    """Undo the last training run, unless a removal has followed it."""
    model = Coordinator(folder).rollback()
    if as_json:
        return say_json(model)
    say(f"Model {model.version} is a {model.cause}: validation macro-F1 {model.macro_f1:.1f}")


def add_rows(
    files: FlowFiles,
    label: Label = None,
    alerts: Alerts = None,
    skip_bad_rows: SkipBadRows = False,
    again: Again = False,
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Store labelled flows for the next training run, and for judging models."""
    take = partial(Coordinator(folder).add_rows, label=label, alerts=alerts or (), again=again)
    shell.add_files(files, take, skip_bad_rows, as_json)


def add_class(
    name: Annotated[str, Argument(metavar="NAME", help="The label that its flows have.")],
    benign: Annotated[bool, Option("--benign", help="Its flows raise no alert.")] = False,
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Make room in the model for a new class."""
    model = Coordinator(folder).add_class(name, benign=benign)
    if as_json:
        return say_json(model)
    say(f"Model {model.version} has {model.cause}. Add rows of it, then `rescind train`.")


def false_alarms(
    percent: Annotated[str, Argument(metavar="PERCENT", help="A number such as 0.5, or off.")],
    folder: FleetFolder = HERE,
    as_json: AsJson = False,
) -> None:
    """Let this PERCENT of benign flows raise an alert. With `off`, the likeliest class decides."""
    try:
        budget = None if percent.lower() == "off" else float(percent.removesuffix("%"))
    except ValueError:
        raise typer.BadParameter(
            "write a number with a decimal point, such as 0.5, or off"
        ) from None
    model = Coordinator(folder).limit_false_alarms(budget)
    if as_json:
        return say_json(model)
    say(
        f"Model {model.version}: on the validation rows, {model.false_alarms:.2f}% false alarms "
        f"and {model.detected:.1f}% of attacks detected"
    )
