"""Run a suite's trials over local processes, and write its report."""

import importlib
import itertools
import multiprocessing
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, cast

import msgspec

from benchmarks import results
from benchmarks.results import Report, Target, Trial
from benchmarks.workspace import Figures, Workspace
from coordinator.demo.sources import data_file
from edge_sdk.cli.shell import say
from edge_sdk.files import read_bounded, write_atomically
from protocol.keys import sha256


class Suite(Protocol):
    DATA: Sequence[str]
    SEEDS: Sequence[int]

    def workspaces(self, space: Workspace, first_seed: bool) -> list[Workspace]:
        """The trials on one file with one seed."""

    def measure(self, space: Workspace) -> dict[str, Figures]:
        """The figures of each arm of one trial."""

    def targets(self, trials: list[Trial]) -> list[Target]: ...

    def describe(self, trials: list[Trial], out: Path) -> str:
        """Markdown. Plots that it refers to are written to `out`."""


def run_suite(
    name: str, files: Sequence[Path], seeds: Sequence[int], out: Path, jobs: int
) -> Report:
    suite, spaces = _suite(name), []
    seeds, files = seeds or suite.SEEDS, files or [data_file(file) for file in suite.DATA]
    for seed, file in itertools.product(seeds, files):
        content = sha256(read_bounded(file, 2**32)).hex()[:8]
        folder = out / "cache" / name / f"{file.name.partition('.')[0]}-{content}-seed{seed}"
        spaces += suite.workspaces(Workspace(file, seed, folder), seed == seeds[0])
    # A trial gets one core, so that its seconds do not depend on how many run beside it.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(jobs) as pool:
        trials = pool.starmap(run_trial, [(name, space) for space in spaces], chunksize=1)
    return write_report(name, trials, out)


def run_trial(name: str, space: Workspace) -> Trial:
    space.folder.mkdir(parents=True, exist_ok=True)
    arms = _suite(name).measure(space)
    say(f"finished {space.folder.name}", aside=True)
    skew = f", Dirichlet {space.skew:g}" if space.dataset.schema.shape else ""
    return Trial(Path(space.dataset.name).name + skew, space.seed, space.fold, arms)


def write_report(name: str, trials: list[Trial], out: Path) -> Report:
    suite, seeds = _suite(name), sorted({trial.seed for trial in trials})
    report = Report(name, seeds, results.versions(), suite.targets(trials), trials)
    write_atomically(out / f"{name}.json", msgspec.json.format(msgspec.json.encode(report)))
    page = f"# {name}\n\n{results.targets_table(report.targets)}\n{suite.describe(trials, out)}"
    write_atomically(out / f"{name}.md", page.encode())
    return report


def _suite(name: str) -> Suite:
    return cast(Suite, importlib.import_module(f"benchmarks.suites.{name}"))
