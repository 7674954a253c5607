"""Tables and progress bars. Every cell is plain text, never markup."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from coordinator.reports import RequestReport, RunReport
from edge_sdk.common.cli.shell import printable

Show = Callable[[str, float], None]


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
    bar = progress.Progress(
        *columns,
        console=console,
        refresh_per_second=4,
        transient=True,
    )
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
