"""Read a labelled file that has no schema yet, and decide which columns are features."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from coordinator.data.presets import Preset, recognise
from edge_sdk.files import StrPath
from edge_sdk.readers.arrays import Arrays, is_array_file, number_kind
from edge_sdk.readers.flows import MISSING, Batch, read_flows
from edge_sdk.readers.table import Table, fold, open_table
from protocol.encoder import Flows, Schema
from protocol.errors import RescindError
from protocol.messages import MAX_CLASSES
from protocol.model import Classes

_LABEL_COLUMNS = ("label", "class", "attack", "category")
_BENIGN_LABELS = ("benign", "normal", "benigntraffic")
_IDENTIFIER = re.compile(
    r"|unnamed: \d+|index|u?id|flow.?id|ts|time|timestamp|date|datetime|[sl]time"
    r"|(src|dst|source|destination).?(ip|addr|address|mac)|id\.(orig|resp)_h"
    r"|(src|source).?port|sport|id\.orig_p"
)
_NUMERAL = re.compile(r"[-+]?(inf|infinity|[.,]*\d[\d.,]*(e[-+]?\d+)?)")
_ADDRESS = re.compile(r"(25[0-5]|2[0-4]\d|1?\d?\d)(\.(25[0-5]|2[0-4]\d|1?\d?\d)){3}")
_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class Dataset:
    name: str
    schema: Schema
    flows: Flows
    classes: Classes
    rare: list[str]
    dropped: dict[str, str]  # column -> why


def load_dataset(
    path: StrPath, *, label: str | None = None, benign: Sequence[str] = (), rare: Sequence[str] = ()
) -> Dataset:
    preset, dropped = None, dict[str, str]()
    if is_array_file(path):
        arrays = Arrays.load(path, labelled=True)
        if label not in (None, "y"):
            raise RescindError(f"the labels of {path} are its array 'y'; leave --label out")
        schema = Schema([], [], "y", arrays.shape, number_kind(arrays.values))
        flows = _labelled_flows(path, arrays.batches())
    else:
        with open_table(path, _header_score) as table:
            preset = recognise([fold(name) for name in table.header])
            label = _label_column(table, label or (preset.label if preset else None))
            schema, dropped = _choose_columns(table, label, preset)
        flows = _labelled_flows(path, read_flows(path, schema, labelled=True))
    names = sorted(set(flows.labels))
    if not 2 <= len(names) <= MAX_CLASSES:
        raise RescindError(
            f"{path} has {len(names)} class{'es' * (len(names) != 1)} in column {schema.label!r}; "
            f"a detector needs 2 to {MAX_CLASSES}, so give other rows or another --label"
        )
    # Arrays need not be traffic, so they need no benign class, and their class 0 is not one.
    usual = _BENIGN_LABELS if schema.shape else (*_BENIGN_LABELS, "0")
    benign = _named(names, benign, preset.benign if preset else usual)
    if not benign and not schema.shape:
        raise RescindError(f"no class in {path} looks benign; name them with --benign")
    classes = Classes(names, [names.index(name) for name in benign])
    rare = _named(names, rare, preset.rare if preset else ())
    return Dataset(preset.name if preset else str(path), schema, flows, classes, rare, dropped)


def _header_score(cells: list[str]) -> float:
    """A header has more distinct words than a title or a row of data."""
    return len({cell for cell in cells if cell and not _NUMERAL.fullmatch(cell)})


def _label_column(table: Table, wanted: str | None) -> str:
    by_fold = {fold(name): name for name in table.header}
    for candidate in [fold(wanted)] if wanted else _LABEL_COLUMNS:
        if candidate in by_fold:
            return by_fold[candidate]
    raise RescindError(
        f"{table.name} has no {f'column {wanted!r}' if wanted else 'label column'}; "
        f"name one with --label (its header ends with {', '.join(map(repr, table.header[-3:]))})"
    )


def _choose_columns(
    table: Table, label: str, preset: Preset | None
) -> tuple[Schema, dict[str, str]]:
    sample = [cells for _, (_, cells) in zip(range(_SAMPLE_ROWS), table.rows, strict=False)]
    leaking = {*_LABEL_COLUMNS, *(map(fold, (preset.label, *preset.leaking)) if preset else ())}
    numeric, categorical, dropped = [], [], {}
    for column, name in enumerate(table.header):
        if name == label:
            continue
        cells = Counter(fold(row[column]) for row in sample if column < len(row))
        cells = Counter({cell: n for cell, n in cells.items() if cell not in MISSING})
        numerals = sum(n for cell, n in cells.items() if _NUMERAL.fullmatch(cell))
        addresses = sum(n for cell, n in cells.items() if _ADDRESS.fullmatch(cell))
        if _IDENTIFIER.fullmatch(fold(name)) or addresses > cells.total() / 2:
            dropped[name] = "it identifies a flow, a host or a time"
        elif fold(name) in leaking:
            dropped[name] = "it gives the label away"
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
        raise RescindError(f"{table.name} has no numeric column; check its header and separator")
    return Schema(numeric, categorical, label), dropped


def _labelled_flows(path: StrPath, read: Iterable[Batch]) -> Flows:
    """With each label in its most common spelling."""
    batches = list(read)
    if not batches:
        raise RescindError(f"{path} has no rows; give a file with labelled flows")
    flows = Flows.concatenate([batch.flows for batch in batches])
    if (flows.labels == "").any():
        line = np.concatenate([batch.lines for batch in batches])[flows.labels == ""][0]
        raise RescindError(f"{path}, line {line}: the label is empty; fill it or remove the row")
    spellings = {fold(name): name for name, _ in reversed(Counter(flows.labels).most_common())}
    labels = np.array([spellings[fold(label)] for label in flows.labels], object)
    return Flows(flows.numbers, flows.words, labels)


def _named(names: list[str], given: Sequence[str], defaults: Sequence[str]) -> list[str]:
    known = {fold(name) for name in names}
    if unknown := [name for name in given if fold(name) not in known]:
        raise RescindError(f"there is no class {unknown[0]!r}; choose from {names}")
    wanted = {fold(name) for name in given or defaults}
    return [name for name in names if fold(name) in wanted]
