"""The `rescind-bench` command."""

import os
from pathlib import Path
from typing import Annotated, Literal, get_args

import typer
from typer import Argument, Option

from benchmarks import board
from coordinator.extras import require_extra
from edge_sdk.common.cli.options import AsJson, Verbose, path_option
from edge_sdk.common.cli.program import run, single
from edge_sdk.common.cli.shell import say, say_json
from protocol.errors import RescindError

Suite = Literal[
    "days", "sites", "blame", "paper", "removal", "audit", "wire", "device", "erasure", "faults",
    "scale", "unfamiliar", "console",
]  # fmt: skip
SUITES = get_args(Suite)
_CORES = os.cpu_count() or 1
_STEP_MINUTES = 9.0
_WHERE = "Where it runs"  # a heading in the help


def bench(
    context: typer.Context,
    suite: Annotated[Suite, Argument(metavar="SUITE", help=f"One of {', '.join(SUITES)}.")],
    data: Annotated[
        list[Path] | None,
        path_option(help="Labelled flows.  [default: the suite's own, in RESCIND_DATA]"),
    ] = None,
    seeds: Annotated[
        str, Option(metavar="1,2,3", help="Repeat the trials with each of these.")
    ] = "",
    out: Annotated[Path, path_option(help="The folder for tables, figures and the cache.")] = Path(
        "results"
    ),
    jobs: Annotated[
        int, Option(min=1, metavar="N", help="Trials at once.", rich_help_panel=_WHERE)
    ] = _CORES,
    cluster: Annotated[
        str | None,
        Option(
            metavar="ADDRESS",
            help="Run them on this Dask scheduler's workers.",
            rich_help_panel=_WHERE,
        ),
    ] = None,
    compute: Annotated[
        Literal["cpu", "cuda"],
        Option(help="For `paper`: with cuda, the papers' own networks.", rich_help_panel=_WHERE),
    ] = "cpu",
    minutes: Annotated[
        float | None,
        Option(min=0.01, metavar="N", help="Stop then, to resume later.  [default: 9 with cuda]"),
    ] = None,
    folder: Annotated[
        Path | None,
        path_option(
            "--dir", help="For `device`: measure this joined device alone.", rich_help_panel=_WHERE
        ),
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run a benchmark suite. It resumes from the cache in --out; delete that to start afresh."""
    numbers = _seeds(seeds)
    if folder:
        if suite != "device":
            context.fail("--dir goes with `device` only")
        return _this_board(folder, as_json)
    if compute == "cuda" and suite != "paper":
        context.fail("--compute cuda goes with `paper` only")
    if minutes and cluster:
        context.fail("--minutes cannot stop a cluster's workers")
    require_extra("bench")
    from benchmarks.results import targets_table
    from benchmarks.runner import run_suite

    if compute == "cuda":
        from coordinator.models.neural.network import compute_device

        compute_device(compute)
        minutes = minutes or _STEP_MINUTES
    report = run_suite(suite, tuple(data or ()), numbers, out, jobs, cluster, compute, minutes)
    if as_json:
        return say_json(report)
    page = (out / f"{suite}.md").read_text() if suite == "paper" else targets_table(report.targets)
    for line in page.splitlines():
        say(line)
    say(f"Tables are in {out / suite}.md, raw figures in {out / suite}.json")
    if not report.trials:
        raise RescindError("there was no data to measure; give --data, or set RESCIND_DATA")


def _seeds(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(part.isdecimal() for part in parts):
        raise typer.BadParameter("write whole numbers, as 1,2,3", param_hint="'--seeds'")
    return list(dict.fromkeys(map(int, parts)))


def _this_board(folder: Path, as_json: bool) -> None:
    costs = board.in_a_process(folder)
    if as_json:
        return say_json({name: cost._asdict() for name, cost in costs.items()})
    for name, cost in costs.items():
        say(f"{name:<22}{cost.found:>10,.2f}   floor {cost.floor:>8,.2f}: {board.FLOORS[name]}")


rescind_bench = single("rescind-bench", bench)


def main() -> None:
    run(rescind_bench)
