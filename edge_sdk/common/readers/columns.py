"""Plain lines as columns, parsed in C. Lines that this declines are read one by one."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
import numpy as np

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

NUMBER, TEXT = "number", "text"

_NUMBERS = msgspec.json.Decoder(list[float])  # twice as fast as numpy.loadtxt


class Splitter:
    def __init__(self, separator: str, width: int, kinds: Mapping[int, str]) -> None:
        self._separator, self._width = separator, width
        self._numeric = [place for place, kind in kinds.items() if kind == NUMBER]
        self._textual = [place for place, kind in kinds.items() if kind == TEXT]

    def columns(self, lines: Sequence[str]) -> dict[int, Any] | None:
        """An array for each of numbers, and a list for each of texts.

        None if a line is empty, has another width, or spells a number otherwise than JSON does.
        """
        separator, width = self._separator, self._width
        lines = [line.rstrip("\r\n") for line in lines]
        if len(separator) != 1 or not all(map(str.strip, lines)):
            return None
        if {line.count(separator) for line in lines} != {width - 1}:
            return None
        cells = separator.join(lines).split(separator)
        written = ",".join(",".join(cells[place::width]) for place in self._numeric)
        try:
            numbers = np.array(_NUMBERS.decode(f"[{written}]"))
            columns = numbers.reshape(len(self._numeric), len(lines))
        except (msgspec.DecodeError, ValueError):
            return None
        texts = {place: cells[place::width] for place in self._textual}
        return dict(zip(self._numeric, columns, strict=True)) | texts


def mapped(convert: Callable[[K], V], cells: Iterable[K]) -> list[V]:
    """For a column of few distinct values."""
    cells = list(cells)
    return list(map({cell: convert(cell) for cell in set(cells)}.__getitem__, cells))
