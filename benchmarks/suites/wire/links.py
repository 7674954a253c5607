"""The shaped links, and how spans of time on them become figures."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.proxy import Line
from benchmarks.workspace import Figures

Span = tuple[float, float]

IDLE_SECONDS = 122.0  # two of MQTT's keep-alives
PAUSE = 0.005  # between rounds, and outside their time


class Link(NamedTuple):
    name: str
    round_trip: float
    down: float
    up: float
    rounds: int
    repeats: int  # of a spell of rounds
    sessions: int = 0  # of an enrolment and each removal

    def line(self) -> Line:
        return Line(self.round_trip, self.down, self.up)

    @property
    def settling(self) -> float:
        """Seconds in which the last acknowledgements arrive."""
        return 0.3 + 3 * self.round_trip


LOOPBACK = Link("loopback", 0, math.inf, math.inf, 200, 3, 3)
LTE = Link("LTE", 0.07, 12e6, 12e6, 20, 3, 1)
LINKS = (
    LOOPBACK,
    LTE,
    Link("NB-IoT", 1.0, 127e3, 159e3, 3, 1),
)


def latency(seconds: Sequence[float]) -> Figures:
    p50, p95 = 1000 * np.percentile(seconds, [50, 95])
    return {"p50": p50, "p95": p95, "samples": len(seconds)}


def traffic(lines: Collection[Line], span: Span, times: float = 1) -> Figures:
    """For one device, and one of the `times` that something happened."""
    down, up = np.mean([line.between(*span) for line in lines], axis=0) / times
    return {"down": down, "up": up, "bytes": down + up}


def of_rounds(lines: Collection[Line], spans: Sequence[Span]) -> Figures:
    """The first round only warms up, and the last only closes the count of the one before."""
    counted = spans[1:-1]
    whole = counted[0][0], spans[-1][0]
    return latency([end - start for start, end in counted]) | traffic(lines, whole, len(counted))
