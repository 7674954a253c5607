"""Decide, from a table that has no schema yet, which columns are features."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.data.presets import IOT_23, UNSW_RAW, Preset, recognise
from edge_sdk.common.readers import connections
from edge_sdk.common.readers.flows import MISSING
from edge_sdk.common.readers.formats import open_table
from edge_sdk.common.readers.table import Table, fold
from edge_sdk.common.storage.files import StrPath
from protocol.errors import InvalidInput
from protocol.model.encoder import Schema

_LABEL_COLUMNS = ("label", "class", "attack", "category")
_IDENTIFIER = re.compile(
    r"|unnamed: \d+|index|u?id|flow.?id|ts|time|timestamp|date|datetime|[sl]time"
    r"|(src|dst|dest|source|destination).?(ip|addr|address|mac)|id\.(orig|resp)_h"
    r"|(src|source).?port|sport|id\.orig_p"
)
_NUMERAL = re.compile(r"[-+]?(inf|infinity|[.,]*\d[\d.,]*(e[-+]?\d+)?)")
_ADDRESS = re.compile(r"(25[0-5]|2[0-4]\d|1?\d?\d)(\.(25[0-5]|2[0-4]\d|1?\d?\d)){3}")
_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class Layout:
    schema: Schema
    preset: Preset
    dropped: dict[str, str]  # column -> why
    has_labels: bool


def survey(path: StrPath, label: str | None, columns: Sequence[str], drop: Sequence[str]) -> Layout:
    with open_table(path, _header_score, columns) as table:
        if not columns and _is_a_row(table.header, label):
            width = len(table.header) - (not table.header[-1])  # a line may end in a separator
            if width == len(UNSW_RAW.columns) and _ADDRESS.fullmatch(table.header[0]):
                return survey(path, label, UNSW_RAW.columns, drop)
            raise InvalidInput(f"{path} has no header; name its columns with --columns A,B,C")
        if unknown := [name for name in drop if fold(name) not in map(fold, table.header)]:
            raise InvalidInput(f"{path} has no column {unknown[0]!r} to drop")
        dropped = {n: "--drop names it" for n in table.header if fold(n) in map(fold, drop)}
        preset = recognise(table.header)
        found = _label_column(table, label, preset)
        if table.header[: len(connections.HEADER)] == connections.HEADER:
            preset = IOT_23 if found else Preset("Zeek or Suricata connections")
            numeric, categorical = (
                [name for name in names if name not in dropped]
                for names in (connections.NUMERIC, connections.CATEGORICAL)
            )
        else:
            numeric, categorical = _features(table, found, preset, dropped)
    names, renamed = list(columns or preset.columns), dict(preset.renamed)
    schema = Schema(numeric, categorical, found or "label", columns=names, renamed=renamed)
    return Layout(schema, preset, dropped, found is not None)


def _header_score(cells: list[str]) -> float:
    """A header has more distinct words than a title or a row of data.

    A cell with a semicolon is what is left of a row that was split at its decimal commas.
    """
    return len(
        {cell for cell in cells if cell and ";" not in cell and not _NUMERAL.fullmatch(cell)}
    )


def _is_a_row(header: list[str], label: str | None) -> bool:
    """Columns may be numbered, but the label's has a name."""
    cells = list(map(fold, header))
    numerals = sum(bool(_NUMERAL.fullmatch(cell)) for cell in cells)
    return 2 * numerals >= len(cells) and {fold(label or "label"), *_LABEL_COLUMNS}.isdisjoint(
        cells
    )


def _label_column(table: Table, wanted: str | None, preset: Preset) -> str | None:
    by_fold = {fold(name): name for name in table.header}
    for candidate in [wanted] if wanted else preset.labels or _LABEL_COLUMNS:
        if fold(candidate) in by_fold:
            return by_fold[fold(candidate)]
    if wanted:
        raise InvalidInput(
            f"{table.name} has no column {wanted!r}; "
            f"its header ends with {', '.join(map(repr, table.header[-3:]))}"
        )
    return None


def _features(
    table: Table, label: str | None, preset: Preset, dropped: dict[str, str]
) -> tuple[list[str], list[str]]:
    """The numeric and the categorical ones. The others are added to `dropped`."""
    sample = [cells for _, cells in itertools.islice(table.rows, _SAMPLE_ROWS)]
    leaking = {*_LABEL_COLUMNS, *map(fold, (*preset.labels, *preset.leaking))}
    numeric, categorical, folded = [], [], list(map(fold, table.header))
    for column, name in enumerate(table.header):
        if name == label or name in dropped or fold(name) in folded[:column]:
            continue
        cells = Counter(fold(row[column]) for row in sample if column < len(row))
        cells = Counter({cell: n for cell, n in cells.items() if cell not in MISSING})
        numerals = sum(n for cell, n in cells.items() if _NUMERAL.fullmatch(cell))
        addresses = sum(n for cell, n in cells.items() if _ADDRESS.fullmatch(cell))
        if _IDENTIFIER.fullmatch(fold(name)) or addresses > cells.total() / 2:
            dropped[name] = "it identifies a flow, a host or a time"
        elif fold(name) in leaking:
            dropped[name] = "it gives the label away"
        elif preset.name and fold(name).removesuffix(".1") in folded[:column]:
            dropped[name] = "it repeats another column"  # as pandas renames it
        elif sample and not cells:
            dropped[name] = "it is empty"
        # A majority, so that one typo is reported as a bad row and does not change the column.
        elif numerals > cells.total() / 2:
            numeric.append(name)
        elif len(cells) > max(len(sample) / 2, 20):
            dropped[name] = "its text differs in most rows"
        else:
            categorical.append(name)
    if sample and not numeric:
        raise InvalidInput(f"{table.name} has no numeric column; check its header and separator")
    return numeric, categorical
