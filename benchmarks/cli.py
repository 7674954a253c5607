"""The `rescind-bench` command."""

import os
from pathlib import Path

import click

from coordinator.extras import require_extra
from edge_sdk.cli.shell import PATH, json_option, run, say, say_json, verbose_option

SUITES = ("wire", "device", "methods", "removal", "arfu", "feddam", "exact", "faults", "scale")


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
@json_option
@verbose_option
def bench(
    suite: str,
    data: tuple[Path, ...],
    seeds: list[int],
    out: Path,
    jobs: int,
    cluster: str | None,
    as_json: bool,
) -> None:
    """Run a benchmark suite. It resumes from the cache in --out; delete that to start afresh."""
    require_extra("bench")
    from benchmarks.results import targets_table
    from benchmarks.runner import run_suite

    report = run_suite(suite, data, seeds, out, jobs, cluster)
    if as_json:
        return say_json(report)
    for line in targets_table(report.targets).splitlines():
        say(line)
    say(f"Tables are in {out / suite}.md, raw figures in {out / suite}.json")


def main() -> None:
    run(bench)
