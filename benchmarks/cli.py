"""The `rescind-bench` command."""

import os
from pathlib import Path

import click

from benchmarks import board
from coordinator.service.extras import require_extra
from edge_sdk.common.cli.shell import PATH, json_option, run, say, say_json, verbose_option
from protocol.errors import RescindError

SUITES = (
    "wire",
    "device",
    "methods",
    "removal",
    "audit",
    "arfu",
    "feddam",
    "exact",
    "faults",
    "scale",
)


def _seeds(_: click.Context, __: click.Parameter, text: str | None) -> list[int]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() for part in parts):
        raise click.BadParameter("write whole numbers, as 1,2,3")
    return list(dict.fromkeys(map(int, parts)))


@click.command("rescind-bench")
@click.argument("suite", type=click.Choice(SUITES))
@click.option(
    "--data", type=PATH, multiple=True, help="[default: the suite's own, in RESCIND_DATA]"
)
@click.option("--seeds", callback=_seeds, help="As 1,2,3.")
@click.option("--out", type=PATH, default="results", show_default=True)
@click.option("--jobs", type=click.IntRange(1), default=os.cpu_count(), help="Trials at once.")
@click.option("--cluster", metavar="ADDRESS", help="Run them on this Dask scheduler's workers.")
@click.option("--dir", "folder", type=PATH, help="For `device`: measure this joined device alone.")
@json_option
@verbose_option
def bench(
    suite: str,
    data: tuple[Path, ...],
    seeds: list[int],
    out: Path,
    jobs: int,
    cluster: str | None,
    folder: Path | None,
    as_json: bool,
) -> None:
    """Run a benchmark suite. It resumes from the cache in --out; delete that to start afresh."""
    if folder:
        if suite != "device":
            raise click.UsageError("--dir goes with `device` only")
        return _this_board(folder, as_json)
    require_extra("bench")
    from benchmarks.results import targets_table
    from benchmarks.runner import run_suite

    report = run_suite(suite, data, seeds, out, jobs, cluster)
    if as_json:
        return say_json(report)
    for line in targets_table(report.targets).splitlines():
        say(line)
    say(f"Tables are in {out / suite}.md, raw figures in {out / suite}.json")
    if not report.trials:
        raise RescindError("there was no data to measure; give --data, or set RESCIND_DATA")


def _this_board(folder: Path, as_json: bool) -> None:
    costs = board.in_a_process(folder)
    if as_json:
        return say_json({name: cost._asdict() for name, cost in costs.items()})
    for name, cost in costs.items():
        say(f"{name:<22}{cost.found:>10,.2f}   floor {cost.floor:>8,.2f}: {board.FLOORS[name]}")


def main() -> None:
    run(bench)
