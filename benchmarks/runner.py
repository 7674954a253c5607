"""Run a suite's trials over local processes or a Dask cluster, and write its report."""

import importlib
import itertools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Protocol, cast

import msgspec

from benchmarks import results
from benchmarks.results import Report, Target, Trial
from benchmarks.workspace import Figures, Workspace
from coordinator.data.dataset import flow_files
from coordinator.demo.datasets import data_file
from edge_sdk.common.cli.shell import say
from edge_sdk.common.storage.files import read_bounded, write_atomically
from protocol.crypto.keys import sha256
from protocol.errors import RescindError, Unmet

Work = Callable[[Workspace], Trial]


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
    name: str,
    files: Sequence[Path],
    seeds: Sequence[int],
    out: Path,
    jobs: int,
    cluster: str | None = None,
    compute: str = "cpu",
    minutes: float | None = None,
) -> Report:
    suite, spaces = _suite(name), []
    seeds, files = seeds or suite.SEEDS, files or [data_file(file) for file in suite.DATA]
    present = {file: _fingerprint(file) for file in files if file.exists()}
    for seed, file in itertools.product(seeds, present):
        folder = out / "cache" / name / f"{file.name.partition('.')[0]}-{present[file]}-seed{seed}"
        space = Workspace(file.absolute(), seed, folder.absolute(), compute=compute)
        spaces += suite.workspaces(space, seed == seeds[0])
    work = partial(run_trial, name)
    here = partial(_on_this_machine, jobs, minutes=minutes)
    trials = _on_cluster(cluster, work, spaces) if cluster else here(work, spaces)
    missing = [
        Target(f"{f.name}: no such file", None, "", False) for f in files if f not in present
    ]
    return write_report(name, trials, out, missing)


def run_trial(name: str, space: Workspace) -> Trial:
    space.folder.mkdir(parents=True, exist_ok=True)
    arms = _suite(name).measure(space)
    arms = {arm: {key: float(x) for key, x in found.items()} for arm, found in arms.items()}
    say(f"finished {space.folder.name}", aside=True)
    title = ", ".join(filter(None, [space.title, space.setting]))
    return Trial(title, space.seed, arms)


def write_report(
    name: str, trials: list[Trial], out: Path, missing: Sequence[Target] = ()
) -> Report:
    suite, seeds = _suite(name), sorted({trial.seed for trial in trials})
    out.mkdir(parents=True, exist_ok=True)
    targets, tables = (suite.targets(trials), suite.describe(trials, out)) if trials else ([], "")
    report = Report(name, seeds, results.versions(), [*targets, *missing], trials)
    write_atomically(out / f"{name}.json", msgspec.json.format(msgspec.json.encode(report)))
    page = f"# {name}\n\n{results.targets_table(report.targets)}\n{tables}"
    write_atomically(out / f"{name}.md", page.encode())
    return report


def _fingerprint(data: Path) -> str:
    contents = (sha256(read_bounded(file, 2**32)) for file in flow_files([data]))
    return sha256(b"".join(contents)).hex()[:8]


def _on_this_machine(
    jobs: int, work: Work, spaces: list[Workspace], minutes: float | None
) -> list[Trial]:
    # A trial gets one core, so that its seconds do not depend on how many run beside it.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with multiprocessing.get_context("spawn").Pool(max(1, min(jobs, len(spaces)))) as pool:
        try:
            return pool.map_async(work, spaces, chunksize=1).get(minutes and 60 * minutes)
        except multiprocessing.TimeoutError:
            raise Unmet(f"{minutes:g} minutes are over; run it again, and it goes on") from None


def _on_cluster(address: str, work: Work, spaces: list[Workspace]) -> list[Trial]:
    """Its workers must see the data and the cache at the same paths as this machine."""
    from distributed import Client

    try:
        client = Client(address, timeout=15)
    except (OSError, ValueError) as error:
        raise RescindError(f"cannot reach a Dask scheduler at {address}: {error}") from error
    with client:
        if any(threads > 1 for threads in client.nthreads().values()):
            raise RescindError("trials cannot share a process; start the workers with --nthreads 1")
        return list(client.gather(client.map(work, spaces, pure=False)))


def _suite(name: str) -> Suite:
    return cast(Suite, importlib.import_module(f"benchmarks.suites.{name}"))
