"""Cells as numbers, categories and labels in any spelling: one by one, or by the column."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import repeat
from typing import Any, TypeVar

import msgspec
import numpy as np

from edge_sdk.common.readers.lines import UNDECODED
from edge_sdk.common.readers.tables.table import fold

MAX_WORD = 256  # characters of a category or a label
MISSING = frozenset({"", "-", "nan", "na", "n/a", "null"})
FORMULA = re.compile(r"'*[-=+@]")  # how a cell begins that a spreadsheet would compute
_LARGEST = float(np.finfo(np.float32).max)
_TRUTH = {"true": 1.0, "false": 0.0}
HEXADECIMAL = re.compile(r"0x[0-9a-f]{1,16}")
_NARROW = {0xFEE0 + code: code for code in range(33, 127)}  # from full-width forms
_RESPELLINGS = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"^'|^=\"(.*)\"$", r"\1"),  # kept as text by a spreadsheet
        (r"^[\u2212\u2013]", "-"),
        (r"^\(([^-+]+)\)$|^([^-+]+)-$", r"-\1\2"),
        (r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", ""),  # digit groups that no decimal mark looks like
    )
]
_DASHES = dict.fromkeys(map(ord, f"\u2010\u2011\u2012\u2013\u2014\u2212\x96{UNDECODED}"), "-")
_WHOLE = re.compile(r"^(\d+)[.,]0+$")
K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

NUMBER, TEXT = "number", "text"

_NUMBERS = msgspec.json.Decoder(list[float])  # twice as fast as numpy.loadtxt


def number(cell: str, separator: str) -> float:
    if (cell := fold(cell)) in MISSING:
        return 0.0
    cell = cell.replace(",", ".") if separator == ";" else cell
    try:
        return float(cell)
    except ValueError:
        cell = respelled(cell)
    if cell in _TRUTH:
        return _TRUTH[cell]
    return float(int(cell, 16) if HEXADECIMAL.fullmatch(cell) else cell)


def respelled(cell: str) -> str:
    """With plain digits and signs, if it is a number."""
    cell = cell.translate(_NARROW)
    for pattern, plain in _RESPELLINGS:
        cell = pattern.sub(plain, cell)
    return cell


def text(cell: str) -> str:
    """Less the apostrophe that keeps a spreadsheet from taking it for a formula."""
    cell = cell.strip()
    if len(cell) > MAX_WORD:
        raise ValueError(f"{cell[:40]!r} and so on is over {MAX_WORD} characters long")
    return cell[1:] if cell[:1] == "'" and FORMULA.match(cell) else cell


@lru_cache(4096)
def category(cell: str) -> str:
    if UNDECODED in (word := fold(text(cell))):
        raise ValueError(undecoded(cell))
    return "" if word in MISSING else word


def keyword(cell: str) -> str:
    """One of a sensor's fixed words, such as a protocol, however it was retyped."""
    return fold(cell).translate(_NARROW).rstrip(".")


def undecoded(cell: str) -> str:
    return f"{cell[:40]!r} is not UTF-8 text; save the file as UTF-8 CSV"


@lru_cache(4096)
def class_key(label: str) -> str:
    """What the spellings of one class share. CIC-IDS2017's dash is a byte that is not UTF-8."""
    return _WHOLE.sub(r"\1", " ".join(fold(label).translate(_NARROW | _DASHES).split()))


def finite(numbers: np.ndarray) -> np.ndarray:
    """NaN counts as 0, like every missing value, and infinity as the largest float32."""
    # Adding zero turns -0.0 into 0.0, so that equal rows have equal bytes.
    found = numbers.clip(-_LARGEST, _LARGEST).astype(np.float32, order="C") + np.float32(0)
    found[np.isnan(found)] = 0
    return np.asarray(found)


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
        lines = list(map(str.rstrip, lines, repeat("\r\n")))
        if len(separator) != 1 or not all(map(str.strip, lines)):
            return None
        if set(map(str.count, lines, repeat(separator))) != {width - 1}:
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
