"""Decide, from a table that has no schema yet, which columns are features."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from coordinator.data import leaks
from coordinator.data.presets import IOT_23, UNSW_RAW, Preset, recognise
from edge_sdk.common.readers.formats import open_table
from edge_sdk.common.readers.labels import PLACEHOLDERS
from edge_sdk.common.readers.lines import BATCH_ROWS, UNDECODED
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.sensors import connections
from edge_sdk.common.readers.sensors.connections import Log
from edge_sdk.common.readers.tables.cells import (
    HEXADECIMAL,
    MISSING,
    class_key,
    respelled,
    undecoded,
)
from edge_sdk.common.readers.tables.table import Table, fold
from edge_sdk.common.storage.files import StrPath
from protocol.errors import InvalidInput
from protocol.model.encoder import Schema
from protocol.origins import address

_LABEL_COLUMNS = ("label", "class", "attack", "category")
_NUMERAL = re.compile(r"[-+]?(inf|infinity|[.,]*\d[\d.,]*(e[-+]?\d+)?)")
# As a category, a number with a unit would be lost without a word. As a number it is refused.
_QUANTITY = re.compile(
    rf"[$€£]? ?({_NUMERAL.pattern}) ?(%|[$€£]|[kmgt]i?b?|b|bytes?|[nµμum]?s|sec|[kmg]?bps|pps)?"
)
_SAMPLE_ROWS, _FEW_VALUES = 20_000, 20
_SENSORS = [*connections.NUMERIC, *connections.CATEGORICAL]


@dataclass(frozen=True)
class Layout:
    schema: Schema
    preset: Preset
    dropped: dict[str, str]  # column -> why
    has_labels: bool


def survey(path: StrPath, label: str | None, columns: Sequence[str], drop: Sequence[str]) -> Layout:
    # Who drops a field of Zeek's that is no feature wants the others as they are.
    reading = Reading(columns, label or connections.LABEL, set(map(fold, drop)) <= set(_SENSORS))
    with open_table(path, _header_score, reading) as table:
        if isinstance(table, Log):
            return _of_sensors(table, label, columns, drop)
        if not columns and _is_a_row(table.header, label):
            width = len(table.header) - (not table.header[-1])  # a line may end in a separator
            if width == len(UNSW_RAW.columns) and address(table.header[0]):
                return survey(path, label, UNSW_RAW.columns, drop)
            raise InvalidInput(f"{path} has no header; name its columns with --columns A,B,C")
        dropped, preset = _dropped(table.name, table.header, drop), recognise(table.header)
        found = _label_column(table, label, preset)
        sample = _sample(table)
    labels = sample[found] if found else []
    numeric, categorical = _features(table.name, sample, found, preset, dropped)
    names, renamed = list(columns or preset.columns), dict(preset.renamed)
    schema = Schema(numeric, categorical, found or "label", columns=names, renamed=renamed)
    return Layout(schema, preset, dropped, found is not None and not _are_placeholders(labels))


def _of_sensors(log: Log, label: str | None, columns: Sequence[str], drop: Sequence[str]) -> Layout:
    if connections.MARK in (dropped := _dropped(log.name, _SENSORS, drop)):
        raise InvalidInput(
            f"{connections.MARK!r} cannot be dropped: it tells how the sensors' logs are read"
        )
    sample = itertools.islice(log.batches, 0 if log.is_capture else _SAMPLE_ROWS // BATCH_ROWS)
    labels = [label for found in sample for label in found.labels]
    if label and not labels:
        raise InvalidInput(f"{log.name} has no field {label!r}; leave --label out")
    numeric, categorical = (
        [name for name in names if name not in dropped]
        for names in (connections.NUMERIC, connections.CATEGORICAL)
    )
    schema = Schema(numeric, categorical, label or connections.LABEL, columns=list(columns))
    is_iot_23 = any("detailed-label" in line for line in log.heading)
    preset = IOT_23 if is_iot_23 else Preset("Zeek or Suricata connections")
    return Layout(schema, preset, dropped, bool(labels) and not _are_placeholders(labels))


def _dropped(source: str, header: list[str], drop: Sequence[str]) -> dict[str, str]:
    if unknown := [name for name in drop if fold(name) not in map(fold, header)]:
        raise InvalidInput(f"{source} has no column {unknown[0]!r} to drop")
    return {name: "--drop names it" for name in header if fold(name) in map(fold, drop)}


def _are_placeholders(labels: Sequence[str]) -> bool:
    return bool(labels) and PLACEHOLDERS.issuperset(map(class_key, labels))


def _sample(table: Table) -> dict[str, list[str]]:
    """The first rows, by column. Of a column that is there twice, the first."""
    rows = [cells for _, cells in itertools.islice(table.rows, _SAMPLE_ROWS)]
    folded = list(map(fold, table.header))
    return {
        name: [row[column] if column < len(row) else "" for row in rows]
        for column, name in enumerate(table.header)
        if folded.index(fold(name)) == column
    }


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
    by_fold = {fold(name): name for name in reversed(table.header)}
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
    source: str,
    sample: dict[str, list[str]],
    label: str | None,
    preset: Preset,
    dropped: dict[str, str],
) -> tuple[list[str], list[str]]:
    """The numeric and the categorical ones. The others are added to `dropped`."""
    leaking = {*_LABEL_COLUMNS, *map(fold, (*preset.labels, *preset.leaking))}
    numeric, categorical, folded = [], [], list(map(fold, sample))
    for place, (name, column) in enumerate(sample.items()):
        if name == label or name in dropped:
            continue
        cells = Counter(cell for cell in map(fold, column) if cell not in MISSING)
        if fold(name) in preset.identifying or leaks.identifies(name, cells):
            dropped[name] = "it identifies a flow, a host or a time"
        elif fold(name) in leaking:
            dropped[name] = "it gives the label away"
        elif preset.name and fold(name).removesuffix(".1") in folded[:place]:
            dropped[name] = "it repeats another column"  # as pandas renames it
        elif column and not cells:
            dropped[name] = "it is empty"
        elif leaks.is_second_label(name, column, sample[label] if label else [""] * len(column)):
            dropped[name] = "it is a second label; to learn that one, name it in --label"
        elif UNDECODED in name:
            raise InvalidInput(f"{source}: the column {undecoded(name)}")
        elif _holds_numbers(cells):
            numeric.append(name)
        elif len(cells) <= max(len(column) / 2, _FEW_VALUES):
            categorical.append(name)
        else:
            dropped[name] = "its text differs in most rows"
    if any(sample.values()) and not numeric:
        raise InvalidInput(f"{source} has no numeric column; check its header and separator")
    return numeric, categorical


def _holds_numbers(cells: Counter[str]) -> bool:
    """A few hexadecimal values are flags or codes, and so categories."""
    if len(cells) > _FEW_VALUES:
        return leaks.mostly(cells, lambda x: _is_a_quantity(x) or HEXADECIMAL.fullmatch(x))
    return leaks.mostly(cells, _is_a_quantity)


def _is_a_quantity(cell: str) -> bool:
    return bool(_QUANTITY.fullmatch(cell) or _QUANTITY.fullmatch(respelled(cell)))
