"""Flows from a file of any kind, or from a program."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from edge_sdk.common.readers.arrays import is_array_file, read_arrays
from edge_sdk.common.readers.flows import Batch, read_flows
from edge_sdk.common.readers.lines import OnBadRow, refuse
from edge_sdk.common.readers.mappings import flows_from_mappings
from edge_sdk.common.storage.files import StrPath
from protocol.errors import InvalidInput
from protocol.model.encoder import Schema
from protocol.origins import Calendar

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


def dated(batches: Iterable[Batch], calendar: Calendar) -> Iterator[Batch]:
    return (replace(batch, calendar=calendar) for batch in batches)
