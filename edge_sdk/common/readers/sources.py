"""Flows from a file of any kind, or from a program."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from edge_sdk.common.readers.alerts import read_alerts
from edge_sdk.common.readers.arrays import is_array_file, read_arrays
from edge_sdk.common.readers.flows import Batch, read_flows
from edge_sdk.common.readers.labels import Labelling, class_index, classified
from edge_sdk.common.readers.lines import OnBadRow, refuse
from edge_sdk.common.readers.mappings import flows_from_mappings
from edge_sdk.common.storage.files import StrPath
from protocol.arrays import Ints
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes, Model

Source = StrPath | Mapping[str, object] | Iterable[Mapping[str, object]]


def read(
    source: Source, schema: Schema, on_bad_row: OnBadRow = refuse, *, labelled: bool = False
) -> Iterator[Batch]:
    is_file = isinstance(source, str | os.PathLike)
    if bool(schema.shape) != (is_file and is_array_file(str(source))):
        form = ".npz files of arrays" if schema.shape else "tables of flows, not arrays"
        raise InvalidInput(f"this fleet takes {form}; give rows like those it was created with")
    if not isinstance(source, str | os.PathLike):
        rows = [source] if isinstance(source, Mapping) else source
        return flows_from_mappings(rows, schema, on_bad_row)
    if schema.shape:
        return read_arrays(source, schema, labelled=labelled)
    return read_flows(source, schema, on_bad_row)


def read_classified(
    source: Source,
    model: Model,
    label: str | None,
    alert_files: Sequence[StrPath],
    on_bad_row: OnBadRow,
) -> Iterator[tuple[Flows, Ints]]:
    """Flows with the index of their class."""
    schema, classes = model.encoder.schema, model.classes
    given = None if label is None else classes.names[class_index(classes, label)]
    with read_alerts(alert_files, on_bad_row) as alerts:
        labelling = Labelling(schema, given, alerts, _first_benign(classes), classes.names)
        batches = read(source, schema, on_bad_row, labelled=given is None)
        for batch in labelling.apply(batches, on_bad_row):
            yield classified(batch, classes, on_bad_row)


def _first_benign(classes: Classes) -> str:
    return next((classes.names[index] for index in classes.benign if index in classes.live), "")
