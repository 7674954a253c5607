"""Commands that improve the model: training, and its rows, classes and false alarms."""

from collections.abc import Callable
from functools import partial
from typing import Annotated

import typer
from typer import Argument, Option

from coordinator import terminal
from coordinator.api import Coordinator
from coordinator.cli.options import MODELS, FleetFolder, NoWait, Url
from coordinator.cli.reach import reach
from coordinator.cli.sites import MOST_SHOWN, describe_evaluation
from coordinator.reports import RunReport
from coordinator.service.schedule import schedule_in_words
from edge_sdk.common.cli import shell
from edge_sdk.common.cli.options import HERE, Again, Alerts, AsJson, FlowFiles, Label, SkipBadRows
from edge_sdk.common.cli.selecting import Dates, TimeZone
from edge_sdk.common.cli.shell import say, say_json

Rounds = Annotated[
    int | None, Option(min=1, metavar="N", help="Rounds of federated averaging.  [default: 30]")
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
    coordinator = reach(folder, url)
    start = partial(coordinator.train, rounds=rounds, from_scratch=from_scratch, hold=hold)
    _follow_run(coordinator, start, no_wait=no_wait, as_json=as_json)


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
    coordinator = reach(folder, url)
    is_change = off or every is not None
    kept = coordinator.schedule(every) if is_change else coordinator.status().schedule
    if as_json:
        return say_json({"schedule": kept})
    say(schedule_in_words(kept) if kept else "Nothing is scheduled")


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
    coordinator = reach(folder, url)
    start = partial(coordinator.switch, model, rounds=rounds, hold=hold)
    _follow_run(coordinator, start, no_wait=no_wait, as_json=as_json)


def evaluate(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Have each site judge the model in service, and the held one, on its held-back rows."""
    coordinator = reach(folder, url)
    if not coordinator.status().serving:
        say("Nobody serves the fleet, so the sites cannot be asked now.", aside=True)
    found = coordinator.evaluate()
    if as_json:
        return say_json(found)
    describe_evaluation(found, in_full=True)


def promote(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Put the held model in service."""
    model = reach(folder, url).promote()
    if as_json:
        return say_json(model)
    say(f"Model {model.version}, from {model.cause}, is in service")


def discard(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Delete the held model."""
    run = reach(folder, url).discard()
    if as_json:
        return say_json(run)
    say(f"The model of run {run.number} is discarded")


def rollback(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Undo the last training run, unless a removal has followed it."""
    model = reach(folder, url).rollback()
    if as_json:
        return say_json(model)
    figure = f": validation macro-F1 {model.macro_f1:.1f}" * model.is_validated
    say(f"Model {model.version} is a {model.cause}{figure}")


def add_rows(
    files: FlowFiles,
    label: Label = None,
    alerts: Alerts = None,
    skip_bad_rows: SkipBadRows = False,
    again: Again = False,
    time_zone: TimeZone = None,
    dates: Dates = None,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Store labelled flows for the next training run, and for judging models."""
    take = partial(reach(folder, url).add_rows, label=label, alerts=alerts or (), again=again)
    shell.add_files(files, partial(take, time_zone=time_zone, dates=dates), skip_bad_rows, as_json)


def add_class(
    name: Annotated[str, Argument(metavar="NAME", help="The label that its flows have.")],
    benign: Annotated[bool, Option("--benign", help="Its flows raise no alert.")] = False,
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Make room in the model for a new class."""
    model = reach(folder, url).add_class(name, benign=benign)
    if as_json:
        return say_json(model)
    say(f"Model {model.version} has {model.cause}. Add rows of it, then `rescind train`.")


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
    model = reach(folder, url).limit_false_alarms(budget, from_sites=from_sites)
    if as_json:
        return say_json(model)
    if not model.is_validated:
        return say(f"Model {model.version} has {model.cause}")
    say(
        f"Model {model.version}: on the validation rows, {model.false_alarms:.2f}% false alarms "
        f"and {model.detected:.1f}% of attacks detected"
    )


def _follow_run(
    coordinator: Coordinator, start: Callable[..., RunReport], *, no_wait: bool, as_json: bool
) -> None:
    with terminal.progress_bar("Training") as show:
        run = start(wait=not no_wait, on_progress=terminal.run_follower(show))
    if as_json:
        return say_json(run)
    say(f"Run {run.number} is {run.state}" + f": {run.note}" * bool(run.note))
    if any(run.curve):
        say(f"On the coordinator's rows, validation macro-F1 {run.curve[-1]:.1f}")
    if run.curve and (status := coordinator.status()).evaluation:
        describe_evaluation(status.evaluation, in_full=False)
        for warning in status.warnings[:MOST_SHOWN]:
            say(f"WARNING: {warning.text}")
    if run.state == "held":
        say("Next: `rescind promote` or `rescind discard`")
