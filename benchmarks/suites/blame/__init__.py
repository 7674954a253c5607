"""`blame`: finding a poisoner on real sites, and how much harm one device can do."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.suites.blame import hostile, report, tracing
from benchmarks.suites.blame.report import describe, targets
from benchmarks.suites.sites.quality import trained
from benchmarks.suites.sites.spaces import SiteSpace, with_model
from benchmarks.suites.sites.splits import IOT_23, TON_IOT, is_site_set
from benchmarks.workspace import Figures, Workspace
from protocol.errors import InvalidInput

__all__ = ["DATA", "SEEDS", "describe", "measure", "targets", "workspaces"]

DATA = (TON_IOT, IOT_23)
SEEDS = (1,)
_INCIDENTS = {"forest": 32, "edge": 32}  # tried on each site set
_ROUNDS = {"forest": 1, "edge": 15}  # of the run in which the attack takes place

Arms = dict[str, Callable[[], Figures]]


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    if not is_site_set(space.data):
        raise InvalidInput(f"this suite runs on {' and '.join(DATA)}")
    return [SiteSpace(space.data, space.seed, space.folder)]


def measure(space: Workspace) -> dict[str, Figures]:
    if not isinstance(space, SiteSpace):
        raise TypeError("the suite makes its own workspaces")
    return {name: space.figures(name, arm) for name, arm in arms(space).items()}


def arms(space: SiteSpace) -> Arms:
    found: Arms = {}
    for model, rounds in _ROUNDS.items():
        own = with_model(space, model)
        for number in range(_INCIDENTS[model]):
            found[f"{model} incident {number}"] = _on(own, tracing.incident, number, rounds)
        for bound in [hostile.DEFAULT] if model == "forest" else hostile.BOUNDS:
            for attack in (hostile.HONEST, *hostile.ATTACKS):
                name = report.under(model, attack, bound)
                found[name] = _on(own, hostile.further_run, attack, bound, rounds)
    found[report.CONTROLS] = _on(with_model(space, "forest"), tracing.controls)
    if space.data.name == Path(TON_IOT).name:
        cut = with_model(space, "forest", pieces=200)
        found[report.CROWD] = partial(tracing.among_many, cut, 1000)
    return found


def _on(space: SiteSpace, arm: Callable[..., Figures], *arguments: object) -> Callable[[], Figures]:
    """A fleet that has trained honestly."""
    return lambda: arm(space, trained(space), *arguments)
