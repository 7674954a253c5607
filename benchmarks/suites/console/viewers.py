"""Training runs with a process for each agent, in turns with and without people watching."""

import os
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

from benchmarks import processes
from benchmarks.processes import Process, python
from benchmarks.suites.console.serving import console
from benchmarks.suites.sites.quality import trained
from benchmarks.workspace import Figures, Workspace
from coordinator import Coordinator

VIEWERS = 20
_PAGE, _EVERY_SECONDS = "/models", 2.0  # the dearest page, as often as its script fetches it


class _Run(NamedTuple):
    seconds: float
    pages: int
    share: float  # the web server's, of all processor time


def cost(space: Workspace, pairs: int) -> Figures:
    with space.scratch(trained(space)) as folder, ExitStack() as stack:
        served = stack.enter_context(console(folder))
        operator = Coordinator(served.folder)
        agents = [
            stack.enter_context(closing(Process(python("edge_sdk", "run", "--dir", device))))
            for device in folder.glob("devices/*")
        ]
        clients = [stack.enter_context(served.signed_in("viewer")) for _ in range(VIEWERS)]
        processes.until(lambda: operator.status().online == len(agents), "the agents")
        web = _child_of(served.service_pid)
        everyone = [web, served.service_pid, *(agent.running.pid for agent in agents)]

        def run(viewers: list[httpx.Client]) -> _Run:
            with _watching(viewers) as seen:
                before, started = _processor_seconds(everyone), time.perf_counter()
                operator.train(from_scratch=True, hold=True)
                seconds, after = time.perf_counter() - started, _processor_seconds(everyone)
            operator.discard()
            return _Run(seconds, len(seen), (after[0] - before[0]) / (sum(after) - sum(before)))

        run(clients)  # warms up
        alone, watched = list[_Run](), list[_Run]()
        for pair in range(pairs):
            for runs, viewers in [(alone, []), (watched, clients)][:: 1 if pair % 2 else -1]:
                runs.append(run(viewers))
    return {
        "alone": statistics.mean(each.seconds for each in alone),
        "watched": statistics.mean(each.seconds for each in watched),
        "pages": statistics.mean(each.pages for each in watched),
        "share": 100 * statistics.mean(each.share for each in watched),
        **{f"ratio {n}": watched[n].seconds / alone[n].seconds for n in range(pairs)},
    }


@contextmanager
def _watching(viewers: list[httpx.Client]) -> Iterator[list[int]]:
    """The block gets the size of each page that they have fetched."""
    seen, stop = list[int](), threading.Event()

    def watch(viewer: httpx.Client) -> None:
        pause = random.uniform(0, _EVERY_SECONDS)
        while not stop.wait(pause):
            seen.append(len(viewer.get(_PAGE).raise_for_status().content))
            pause = _EVERY_SECONDS

    with ThreadPoolExecutor(VIEWERS) as pool:
        watchers = pool.map(watch, viewers)
        try:
            yield seen
        finally:
            stop.set()
        list(watchers)  # raises what any of them met


def _child_of(pid: int) -> int:
    def parent(stat: Path) -> int:
        try:
            return int(_fields(stat)[1])
        except OSError:  # it has ended
            return 0

    return next(int(s.parent.name) for s in Path("/proc").glob("[0-9]*/stat") if parent(s) == pid)


def _processor_seconds(pids: list[int]) -> list[float]:
    ticks = (_fields(Path(f"/proc/{pid}/stat"))[11:13] for pid in pids)
    return [sum(map(int, each)) / os.sysconf("SC_CLK_TCK") for each in ticks]


def _fields(stat: Path) -> list[str]:
    """From the state on, since a program's name may hold spaces."""
    return stat.read_text().rpartition(")")[2].split()
