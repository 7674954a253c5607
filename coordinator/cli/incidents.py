"""Commands for an incident: find who taught a wrong answer, and try life without them."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

from coordinator.cli.options import Compute, FleetFolder, Names, Url, connect
from coordinator.incidents.blame import Share, ranked
from coordinator.incidents.trials import TrialReport
from coordinator.operations.incidents import Blame, Pause, Resume
from coordinator.operations.looking import Status
from coordinator.operations.uploads import Local
from coordinator.terminal import MOST_SHOWN, print_sites, print_table
from edge_sdk.common.cli.options import HERE, AsJson, path_argument
from edge_sdk.common.cli.program import Commands
from edge_sdk.common.cli.shell import say, say_json, tell

_MOST_RANKED = 10


def blame(
    file: Annotated[Path, path_argument("FILE", "Flows that the model got wrong.")],
    should_be: Annotated[
        str | None,
        Option(metavar="CLASS", help="What they are.  [default: their labels]"),
    ] = None,
    compute: Compute = "auto",
    folder: FleetFolder = HERE,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Rank the devices by their share of a wrong answer. None has to be online."""
    found = connect(folder, url, compute).run(Blame(Local.of(file), should_be))
    if as_json:
        return say_json(found)
    for answer in found.answers[:_MOST_RANKED]:
        say(answer.in_words())
    if shares := ranked(found, _MOST_RANKED):
        say(f"Model {found.model} gets {found.flows:,} of these flows wrong.")
        print_table(("Device", "Share", ""), map(_line, shares))
    say(found.summary)
    if found.finding == "unnamed":
        say("Next: give --should-be CLASS")
    elif shares:
        say("Next: `rescind forget --device NAME --trial --flows FILE`, or `rescind pause NAME`")


def _line(share: Share) -> tuple[str, str, str]:
    side = f"holds them as {share.holds_as}" if share.holds_as else ""
    return share.name, f"{round(100 * share.share)}%", "SUSPECT" if share.suspect else side


def pause(
    names: Names, folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False
) -> None:
    """Keep devices out of training and of the gate, while you look. This is not a removal."""
    fleet = connect(folder, url)
    before, model = fleet.run(Status()).model, fleet.run(Pause(names))
    if as_json:
        return say_json({"paused": names, "model": model})
    stays = f"What they taught stays in model {model.version}."
    gone = f"Model {model.version} leaves out what they taught, until `rescind resume`."
    say(f"Paused {', '.join(names)}. {stays if model.version == before.version else gone}")
    for warning in model.warnings:
        say(warning)


def resume(
    names: Names, folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False
) -> None:
    """End a pause."""
    model = connect(folder, url).run(Resume(names))
    tell(
        as_json,
        {"resumed": names, "model": model},
        f"Resumed {', '.join(names)}. Model {model.version} is in service.",
        *model.warnings,
    )


def describe_trial(trial: TrialReport, what: str) -> None:
    say(f"Without {what}, by {trial.method}:")
    if changes := Counter((flow.before, flow.after) for flow in trial.flows):
        print_table(("Flows", "Now", "Then"), ((n, *pair) for pair, n in changes.most_common()))
    if trial.sites:
        say("At each site, now > then:")
        print_sites(trial.sites[:MOST_SHOWN], recalls=False)
    else:
        say("No site was there to judge it.")
    if trial.kept_attacks:
        say(trial.kept_attacks)
    say(f"Nothing was removed, and model {trial.model} stays in service.")


COMMANDS: Commands = {"blame": blame, "pause": pause, "resume": resume}
