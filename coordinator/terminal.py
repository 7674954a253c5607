"""Tables, the sites' scores and progress bars. Every cell is plain text, never markup."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from coordinator.status.reports import RequestReport, RunReport
from coordinator.status.site_reports import EvaluationReport, SiteReport
from coordinator.wording import abridged, percentages
from edge_sdk.common.cli.shell import printable, say

Show = Callable[[str, float], None]
MOST_SHOWN = 20


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(Text(printable(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)


@contextmanager
def progress_bar(title: str) -> Iterator[Show]:
    """On standard error. It pulses until a share is first shown, and a failure removes it."""
    columns = (
        progress.TextColumn("{task.description:<34}", markup=False),
        progress.BarColumn(20),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[activity]}", markup=False),
    )
    console = Console(stderr=True)
    bar = progress.Progress(*columns, console=console, refresh_per_second=4, transient=True)
    task = bar.add_task(printable(title), total=None, activity="")
    with bar if console.is_interactive else nullcontext():
        yield lambda activity, share: bar.update(
            task, total=1, completed=min(share, 0.99), activity=printable(activity)
        )
    bar.update(task, total=1, completed=1, activity="")
    console.print(bar)


def run_follower(show: Show) -> Callable[[RunReport], None]:
    def follow(run: RunReport) -> None:
        latest = (
            f"round {len(run.curve)}, macro-F1 {run.curve[-1]:.1f}" if any(run.curve) else run.state
        )
        show(latest, len(run.curve) / run.rounds)

    return follow


def request_follower(show: Show) -> Callable[[RequestReport], None]:
    return lambda request: show(request.activity[:60] or request.state, request.progress)


def describe_evaluation(found: EvaluationReport, *, in_full: bool) -> None:
    if found.overall and found.overall.candidate:
        say(f"Model {found.model} in service > the held model of run {found.held_run}")
    if found.overall:
        shown = found.sites if in_full else found.sites[:MOST_SHOWN]
        print_sites([*shown, found.overall] if len(found.sites) > 1 else shown, recalls=in_full)
        if hidden := len(found.sites) - len(shown):
            say(f"And {hidden:,} better sites; `rescind evaluate` lists all.")
    say(found.basis)
    for gap in found.gaps() if found.overall or in_full else []:
        say(gap)
    if found.thin_classes:
        thin = [f"{name} ({rows})" for name, rows in found.thin_classes.items()]
        say(f"WARNING: too few distinct rows to judge {abridged(thin)}")


def print_sites(sites: list[SiteReport], *, recalls: bool) -> None:
    def line(site: SiteReport) -> list[str]:
        models = [site.in_service, *filter(None, [site.candidate])]
        by_class = (
            f"{name} {percentages([each.recalls[name] for each in models])} of {rows:,}"
            for name, rows in site.class_rows.items()
        )
        cells = [
            site.name,
            f"{site.rows:,}",
            percentages([each.detected for each in models]),
            percentages([each.false_alarms for each in models]),
        ]
        if with_corrections:
            cells.append(_corrected(site))
        return [*cells, ", ".join(by_class)] if recalls else cells

    columns = ["Site", "Rows judged", "Attacks detected", "False alarms"]
    if with_corrections := any(site.corrected for site in sites):
        columns.append("With its correction")
    if recalls:
        columns.append("Recall")
    print_table(columns, map(line, sites))
    for site in sites:
        if site.losses:
            say(f"CLEARLY WORSE at {site.name}: {'; '.join(site.losses)}")


def _corrected(site: SiteReport) -> str:
    if not (own := site.corrected):
        return ""
    figures = ((own.detected, "detected"), (own.false_alarms, "false alarms"))
    return ", ".join(f"{percentages([x])} {name}" for x, name in figures if x is not None)
