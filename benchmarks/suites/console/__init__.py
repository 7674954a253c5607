"""`console`: how long its pages take in a large fleet, and what its viewers cost a run."""

from functools import partial
from pathlib import Path

from benchmarks.results import Target, Trial, arms_table, paired, target, values
from benchmarks.suites.console import pages, viewers
from benchmarks.suites.sites.spaces import DealtSpace, with_model
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.datasets import UNSW_NB15

DATA = (UNSW_NB15,)
SEEDS = (1,)

_PAIRS = 12


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    """The coordinator's rows make a tenth device."""
    return [with_model(DealtSpace(space.data, space.seed, space.folder, devices=9), "forest")]


def measure(space: Workspace) -> dict[str, Figures]:
    times = space.figures("pages", partial(pages.times, space))
    by_size = {
        _arm(size): {name: times[f"{size} {name}"] for name in pages.COLUMNS if times}
        for size in pages.SIZES
    }
    return by_size | {"viewers": space.figures("viewers", partial(viewers.cost, space, _PAIRS))}


def targets(trials: list[Trial]) -> list[Target]:
    small, large = map(_arm, pages.SIZES)
    return [
        *(
            target(
                f"{page}: time with {large} over that with {small}",
                paired(trials, large, small, page, lambda ours, theirs: ours / theirs),
                "<=",
                3,
            )
            for page in pages.COLUMNS
        ),
        target(
            f"A run's time with {viewers.VIEWERS} viewers over that with none",
            [ratio for n in range(_PAIRS) for ratio in values(trials, "viewers", f"ratio {n}")],
            "<",
            1.1,
        ),
    ]


def describe(trials: list[Trial], out: Path) -> str:
    of_runs = {
        "alone": "A run, s",
        "watched": "With viewers, s",
        "pages": "Pages served in it",
        "share": "The web server's share of the processor time, %",
    }
    return "\n".join(
        [
            "Milliseconds, as the median wall time from a request to its whole answer.\n",
            arms_table(trials, map(_arm, pages.SIZES), {name: name for name in pages.COLUMNS}),
            arms_table(trials, ["viewers"], of_runs),
        ]
    )


def _arm(size: int) -> str:
    return f"{size:,} devices"
