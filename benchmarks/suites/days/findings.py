"""Findings at sites that the fleet never trained on, beside two plain rules.

A finding is true if at least half of its examples are attacks. A host is found by a true finding
in whose flows it takes part.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.days import logs
from benchmarks.suites.days.logs import DATASET
from benchmarks.workspace import Figures, Workspace
from edge_sdk.common.readers.flows import BATCH_ROWS, Batch
from edge_sdk.detection.detector import Detector
from edge_sdk.detection.watching import Watch

OURS, ZEEK, BEACONS = "findings", "Zeek's old rule for scans", "a plain rule for beacons"
# The thresholds were chosen on these, in a seed that is not reported.
TUNING = (
    "ctu-botnet-4", "ctu-normal-42", "honeypot-4-1", "malware-20-1", "malware-34-1",
    "malware-44-1", "sme11-ubuntu",
)  # fmt: skip
_WINDOW, _DAY = 300e6, 86_400e6  # microseconds

Lines = list[int]  # the examples of a finding


def at_site(space: Workspace, trained: Path, name: str) -> Figures:
    """One with labels stores the benign flows of its first half. Any other stores nothing."""
    log = logs.as_written(space.data)[name]
    times, stored = log.flows.all_origins()[:, 0], log.flows[:0]
    watched, days = np.arange(len(times)), logs.Log(log.flows[np.argsort(times)]).days
    with space.scratch(trained) as copy, closing(Simulator(copy, space.seed)) as fleet:
        if known := logs.labelled(space.data).get(name):
            first, second = known.halves
            watched = np.flatnonzero(times >= second.flows.all_origins()[0, 0])
            stored, days = first.flows[~first.is_attack], second.days
            fleet.forget([name])
        fleet.join("new", stored)
        store = fleet.devices["new"]
        watch = Watch(Detector(store.folder, lambda: store, lambda: fleet.model), None, learn=False)
        ours = [
            [flow.line for flow in each.examples] for each in watch.read(_batches(log, watched))
        ]
    is_attack, rules = logs.attacks_in(name, log), {OURS: ours}
    rules |= {ZEEK: _scans(log, watched), BEACONS: _beacons(log, watched)}
    hosts = set(logs.ATTACKERS.get(name, _main_host(log, watched[is_attack[watched]])))
    figures = {"days": days, "hosts": len(hosts)}
    for rule, found in rules.items():
        true = [lines for lines in found if is_attack[lines].mean() >= 0.5]
        flows = [log.origins[line] for lines in true for line in lines]
        named = {flow.src_ip for flow in flows} | {flow.dest_ip for flow in flows}
        counts = {"found": len(hosts & named), "all": len(found), "false": len(found) - len(true)}
        figures |= {f"{rule}/{figure}": count for figure, count in counts.items()}
    return figures


def summary(sites: list[Figures], rule: str) -> Figures:
    if not (hosts := sum(site["hosts"] for site in sites)):
        return {}
    found, false = (np.array([s[f"{rule}/{f}"] for s in sites]) for f in ("found", "false"))
    days = np.array([site["days"] for site in sites])
    return {
        "hosts": hosts,
        "found": 100 * found.sum() / hosts,
        "false": float(np.mean(false / days)),
        "most false": float(np.max(false / days)),
        "all": sum(site[f"{rule}/all"] for site in sites),
    }


def _batches(log: Batch, lines: np.ndarray) -> Iterator[Batch]:
    for some in np.split(lines, range(BATCH_ROWS, len(lines), BATCH_ROWS)):
        yield Batch(log.source, log.flows[some], some.tolist(), [log.origins[n] for n in some])


def _main_host(log: Batch, attacks: np.ndarray) -> list[str]:
    """Each labelled log is of one host, which is infected or attacked."""
    ends = Counter(end for n in attacks for end in (log.origins[n].src_ip, log.origins[n].dest_ip))
    return [host for host, _ in ends.most_common(1)]


def _scans(log: Batch, lines: np.ndarray) -> list[Lines]:
    """Failed connections to 25 hosts on one port, or to 15 ports of one host, in five minutes."""
    numeric, times = DATASET.schema.numeric, log.flows.all_origins()[:, 0]
    opened, answered = (log.flows.numbers[:, numeric.index(n)] for n in ("src_syn", "dest_syn"))
    tried, found = defaultdict[object, dict[str, int]](dict), dict[object, Lines]()
    for line in lines[opened[lines] > answered[lines]].tolist():
        flow, when = log.origins[line], times[line]
        for same, varying, least in (
            (flow.dest_port, flow.dest_ip, 25),
            (flow.dest_ip, flow.dest_port, 15),
        ):
            (seen := tried[flow.src_ip, same, when // _WINDOW]).setdefault(varying, line)
            if len(seen) == least:
                found.setdefault((flow.src_ip, when // _DAY), list(seen.values()))
    return list(found.values())


def _beacons(log: Batch, lines: np.ndarray) -> list[Lines]:
    """Eight calls of one service over ten minutes, whose gaps are mostly within a fifth."""
    times, calls = log.flows.all_origins()[:, 0], defaultdict(list)
    for line in sorted(lines.tolist(), key=times.__getitem__):
        flow = log.origins[line]
        calls[flow.src_ip, times[line] // _DAY, flow.dest_ip, flow.dest_port].append(line)
    found = defaultdict[object, Lines](list)
    for (source, day, *_), made in calls.items():
        gaps = np.array([times[b] - times[a] for a, b in pairwise(made)])
        is_lasting = len(gaps := gaps[gaps >= 5e6]) >= 7 and gaps.sum() >= 2 * _WINDOW
        if is_lasting and np.median(abs(gaps - np.median(gaps))) <= 0.2 * np.median(gaps):
            found[source, day] += made
    return list(found.values())
