"""Read labelled files that have no schema yet, and write flows back as CSV."""

import csv
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from coordinator.data.columns import Layout, survey
from coordinator.data.leaks import BENIGN_LABELS
from coordinator.data.presets import Preset
from coordinator.wording import counted
from edge_sdk.common.readers.arrays import Arrays, is_array_file, number_kind
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.labels import Labelling, class_in_name
from edge_sdk.common.readers.lines import UNDECODED, refuse
from edge_sdk.common.readers.sensors import connections
from edge_sdk.common.readers.sensors.alerts import read_alerts
from edge_sdk.common.readers.sources import read
from edge_sdk.common.readers.tables.cells import FORMULA, MAX_WORD, class_key, undecoded
from edge_sdk.common.readers.tables.table import fold
from edge_sdk.common.storage.files import StrPath
from protocol.errors import InvalidInput, NotFound
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes
from protocol.wire.messages import MAX_CLASSES

MOST_ROWS = 2_000_000
_FLOW_FILES = frozenset({".csv", ".tsv", ".log", ".json", ".jsonl", ".pcap", ".pcapng", ".cap"})
_ROWS_OF_A_SIDE = 2000
_LEAST_ROWS = 20
_TELLING = 0.99  # of both sides' rows, called rightly

Files = StrPath | Sequence[StrPath]


@dataclass(frozen=True)
class Dataset:
    name: str
    schema: Schema
    flows: Flows
    classes: Classes
    rare: list[str]
    dropped: dict[str, str]  # column -> why


def load_dataset(
    data: Files,
    *,
    label: str | None = None,
    benign: Sequence[str] = (),
    rare: Sequence[str] = (),
    columns: Sequence[str] = (),
    drop: Sequence[str] = (),
    alerts: Sequence[StrPath] = (),
    rename: Mapping[str, str] | None = None,
    classes: Sequence[str] = (),
) -> Dataset:
    """The first file decides the columns. `classes` are those that only the devices hold."""
    given = [data] if isinstance(data, str | os.PathLike) else data
    first, *others = files = flow_files(given)
    name = f"{first} with the other files" if others else str(first)
    layout = _arrays(first, label) if is_array_file(first) else survey(first, label, columns, drop)
    is_quiet = class_key(class_in_name(str(first))) in map(class_key, benign or BENIGN_LABELS)
    if not (layout.has_labels or alerts or others or (classes and is_quiet)):
        raise InvalidInput(
            f"{first} has no label column, or none that is filled; name one with --label, join "
            "Suricata's with --alerts, or give a file for each class, named after it"
        )
    schema, preset = _renaming(layout.schema, rename), layout.preset
    with read_alerts(alerts, refuse) as raised:
        labelling = Labelling(
            schema, None, raised, benign[0] if benign else "Benign", [*benign, *classes]
        )
        batches = (batch for file in files for batch in read(file, schema, labelled=True))
        flows = _gathered(name, labelling.apply(batches))
    names = _with_named(set(flows.labels), classes)
    if not 2 <= len(names) <= MAX_CLASSES:
        raise InvalidInput(
            f"{name} has {counted(len(names), 'class', 'classes')} in column {schema.label!r}; "
            f"a detector needs 2 to {MAX_CLASSES}, so give other rows or another --label"
        )
    # Arrays need not be traffic, so they need no benign class, and their class 0 is not one.
    usual = BENIGN_LABELS if schema.shape else (*BENIGN_LABELS, "0", *preset.benign)
    benign = _named(names, benign, usual)
    if not benign and not schema.shape:
        raise InvalidInput(f"no class in {name} looks benign; name them with --benign")
    known = Classes(names, [names.index(each) for each in benign])
    rare = _named(names, rare, preset.rare)
    return Dataset(preset.name or str(given[0]), schema, flows, known, rare, layout.dropped)


def without_rows(
    classes: Sequence[str],
    *,
    benign: Sequence[str] = (),
    rare: Sequence[str] = (),
    rename: Mapping[str, str] | None = None,
) -> Dataset:
    """On the features that the sensors give. Unless a benign class is named, there is `Benign`."""
    names = _with_named(set(), [*classes, *benign])
    names = names if _named(names, benign, BENIGN_LABELS) else sorted([*names, "Benign"])
    harmless = [names.index(each) for each in _named(names, benign, BENIGN_LABELS)]
    if len(harmless) == len(names):
        raise InvalidInput("a detector needs an attack class; name one in --classes")
    schema = _renaming(
        Schema(connections.NUMERIC, connections.CATEGORICAL, connections.LABEL), rename
    )
    numbers = np.zeros((0, len(schema.numeric)), np.float32)
    flows = Flows(numbers, np.zeros((0, len(schema.categorical)), object), np.zeros(0, object))
    return Dataset("none", schema, flows, Classes(names, harmless), _named(names, rare, ()), {})


def class_name(text: str) -> str:
    if not (0 < len(name := text.strip()) <= MAX_WORD and name.isprintable()):
        raise InvalidInput(f"a class's name has 1 to {MAX_WORD} printable characters")
    return name


def _with_named(found: set[str], named: Sequence[str]) -> list[str]:
    """Of names that differ only in spelling, the first."""
    spellings = [*found, *map(class_name, named)]
    return sorted({class_key(name): name for name in reversed(spellings)}.values())


def _renaming(schema: Schema, rename: Mapping[str, str] | None) -> Schema:
    renamed = {fold(old): new.strip() for old, new in (rename or {}).items()}
    return replace(schema, renamed=schema.renamed | renamed)


def flow_files(paths: Iterable[StrPath]) -> list[Path]:
    """With each folder replaced by the flow files under it."""
    files = []
    for path in map(Path, paths):
        found = sorted(filter(_is_flow_file, path.rglob("*"))) if path.is_dir() else [path]
        if not found:
            raise InvalidInput(f"{path} holds no {', '.join(sorted(_FLOW_FILES))} file")
        files += found
    if not files:
        raise InvalidInput("give at least one file of labelled flows")
    return list(dict.fromkeys(files))


def _is_flow_file(path: Path) -> bool:
    named = not _FLOW_FILES.isdisjoint(map(str.lower, path.suffixes))
    return named and path.is_file() and not path.name.startswith(".")


def _arrays(path: Path, label: str | None) -> Layout:
    arrays = Arrays.load(path, labelled=True)
    if label not in (None, "y"):
        raise InvalidInput(f"the labels of {path} are its array 'y'; leave --label out")
    return Layout(Schema([], [], "y", arrays.shape, number_kind(arrays.values)), Preset(), {}, True)


def _gathered(name: str, batches: Iterable[Batch]) -> Flows:
    """With each label in its most common spelling."""
    parts, rows = [], 0
    for batch in batches:
        parts.append(batch.flows)
        if (rows := rows + len(batch.flows)) > MOST_ROWS:
            raise InvalidInput(
                f"{name} has over {MOST_ROWS:,} rows; give a sample, and leave the rest to devices"
            )
    if not rows:
        raise InvalidInput(f"{name} has no rows; give a file with labelled flows")
    flows = Flows.concatenate(parts)
    rarest_first = reversed(Counter(flows.labels).most_common())
    spellings = {
        class_key(label): label.replace(f" {UNDECODED} ", " - ") for label, _ in rarest_first
    }
    if garbled := [label for label in spellings.values() if UNDECODED in label]:
        raise InvalidInput(f"{name}: the label {undecoded(garbled[0])}")
    labels = np.array([spellings[class_key(label)] for label in flows.labels], object)
    return Flows(flows.numbers, flows.words, labels, flows.origins)


def _named(names: list[str], given: Sequence[str], defaults: Sequence[str]) -> list[str]:
    known = set(map(class_key, names))
    if unknown := [name for name in given if class_key(name) not in known]:
        raise NotFound(f"there is no class {unknown[0]!r}; choose from {names}")
    wanted = set(map(class_key, given or defaults))
    return [name for name in names if class_key(name) in wanted]


def write_flows(path: Path, schema: Schema, flows: Flows, **further: Sequence[str]) -> Path:
    """With `further` columns before the label."""
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*schema.numeric, *schema.categorical, *further, schema.label])
        for numbers, words, *rest in zip(
            flows.numbers.tolist(), flows.words, *further.values(), flows.labels, strict=True
        ):
            writer.writerow([*(f"{x:.9g}" for x in numbers), *map(_inert, [*words, *rest])])
    return path


def _inert(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) else text


def telling_columns(dataset: Dataset) -> list[str]:
    """Those that alone tell attacks from benign flows, as no real measurement does."""
    flows, classes, schema = dataset.flows, dataset.classes, dataset.schema
    is_benign = np.isin(flows.labels, [classes.names[index] for index in classes.benign])
    random = np.random.default_rng(0)
    sides = [random.permutation(np.flatnonzero(side)) for side in (is_benign, ~is_benign)]
    if schema.shape or (size := min(_ROWS_OF_A_SIDE, *map(len, sides))) < _LEAST_ROWS:
        return []
    from sklearn.tree import DecisionTreeClassifier

    rows = np.concatenate([side[:size] for side in sides])
    columns = zip(
        [*schema.numeric, *schema.categorical],
        [*flows.numbers[rows].T, *flows.words[rows].T],
        strict=True,
    )
    answers, telling = is_benign[rows], []
    for name, values in columns:
        ranks = np.unique(values, return_inverse=True)[1][:, None]
        tree = DecisionTreeClassifier(max_leaf_nodes=2 * len(classes.names), random_state=0)
        if tree.fit(ranks[::2], answers[::2]).score(ranks[1::2], answers[1::2]) >= _TELLING:
            telling.append(name)
    return telling
