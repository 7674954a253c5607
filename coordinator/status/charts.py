"""Lay out a line chart, for the template to draw as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

WIDTH, HEIGHT = 400, 190
_LEFT, _RIGHT, _TOP, _BOTTOM = 38, 388, 10, 152
_TICKS = 4


@dataclass(frozen=True)
class Chart:
    points: list[tuple[float, float]]
    levels: list[tuple[float, str]]  # the height and the label of each grid line
    steps: list[tuple[float, str]]
    limit: float | None  # the height of the line that the points should stay under
    width: int = WIDTH
    height: int = HEIGHT
    left: int = _LEFT
    right: int = _RIGHT
    bottom: int = _BOTTOM


def line_chart(values: Sequence[float], limit: float | None = None) -> Chart:
    """Of one value for each round. With a `limit`, the axis starts at zero."""
    shown = [*values, *(() if limit is None else (0, limit))]
    unit = _round_up((max(shown) - min(shown)) / _TICKS or 1)
    low, high = math.floor(min(shown) / unit), math.ceil(max(shown) / unit)
    if low == high:  # a level line: percentages go neither below 0 nor above 100
        low, high = (low - 1, high) if low > 0 else (low, high + 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value / unit - low) / (high - low), 1)

    def x(number: int) -> float:
        share = (number - 1) / (len(values) - 1) if len(values) > 1 else 0.5
        return round(_LEFT + (_RIGHT - _LEFT) * share, 1)

    every = max(1, round(_round_up(len(values) / 6)))
    return Chart(
        [(x(number), y(value)) for number, value in enumerate(values, 1)],
        [(y(tick * unit), f"{tick * unit:g}") for tick in range(low, high + 1)],
        [(x(number), str(number)) for number in range(every, len(values) + 1, every)],
        None if limit is None else y(limit),
    )


def _round_up(size: float) -> float:
    power = 10.0 ** math.floor(math.log10(size))
    return next(step * power for step in (1, 2, 5, 10) if step * power >= size)
