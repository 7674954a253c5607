"""Plain lines as columns, parsed in C. Lines that this declines are read one by one."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

NUMBER, TEXT, _UNUSED = "f8", "O", "U1"


class Splitter:
    def __init__(self, separator: str, width: int, kinds: Mapping[int, str]) -> None:
        self._separator, self._kinds = separator, kinds
        self._row = np.dtype([(str(place), kinds.get(place, _UNUSED)) for place in range(width)])

    def columns(self, lines: Sequence[str]) -> dict[int, Any] | None:
        """An array for each of numbers, and a list for each of texts.

        None if a line is empty, has another width, or spells a number in another way.
        """
        if len(self._separator) != 1 or not lines[0].strip():
            return None
        try:
            rows = np.loadtxt(lines, self._row, comments=None, delimiter=self._separator, ndmin=1)
        except ValueError:
            return None
        found = {place: rows[str(place)] for place in self._kinds}
        texts = {c: found[c].tolist() for c, kind in self._kinds.items() if kind == TEXT}
        return found | texts if len(rows) == len(lines) else None


def mapped(convert: Callable[[K], V], cells: Iterable[K]) -> list[V]:
    """For a column of few distinct values."""
    cells = list(cells)
    return list(map({cell: convert(cell) for cell in set(cells)}.__getitem__, cells))
