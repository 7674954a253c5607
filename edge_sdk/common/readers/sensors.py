"""Zeek's `conn.log`, as TSV or JSON, and Suricata's EVE log, each as a table of connections."""

from collections.abc import Iterable, Iterator, Mapping

import msgspec
from msgspec import Struct, field

from edge_sdk.common.readers.connections import HEADER, LABEL, EveFlow, ZeekConnection
from edge_sdk.common.readers.lines import BadRow, Line, OnBadRow
from edge_sdk.common.readers.table import Row, Table
from protocol.errors import InvalidInput

_FIELDS = "#fields"
_UNSET = frozenset({"-", "(empty)", ""})
_NEEDED = [each.encode_name for each in msgspec.structs.fields(ZeekConnection) if each.required]
_FAULTS = (ValueError, OverflowError, RecursionError)  # msgspec's errors are ValueErrors


class _Kind(Struct):
    event_type: str | None = None
    path: str = field(default="conn", name="_path")


_KIND = msgspec.json.Decoder(_Kind)
_ZEEK = msgspec.json.Decoder(ZeekConnection, strict=False)
_EVE = msgspec.json.Decoder(EveFlow, strict=False)


def is_zeek_tsv(top: list[Line]) -> bool:
    return any(line.startswith(("#separator ", f"{_FIELDS}\t")) for _, line in top)


def is_json(top: list[Line]) -> bool:
    return any(
        line.lstrip().startswith(('{"', '{ "', "[{")) or line.strip() == "{" for _, line in top
    )


def is_record(mapping: Mapping[str, object]) -> bool:
    return "conn_state" in mapping or mapping.get("event_type") == "flow"


def record_cells(record: Mapping[str, object]) -> list[str]:
    """Under `HEADER`. Raises `ValueError` for a field that is missing or wrong."""
    if "event_type" in record:
        return msgspec.convert(record, EveFlow, strict=False).cells()
    return msgspec.convert(record, ZeekConnection, strict=False).cells()


def json_table(name: str, lines: Iterable[Line], on_bad_row: OnBadRow) -> Table:
    """Events of other kinds, such as alerts, are passed over."""

    def rows() -> Iterator[Row]:
        for number, line in lines:
            if not line.strip():
                continue
            try:
                kind = _KIND.decode(line)
                if kind.event_type not in (None, "flow") or kind.path != "conn":
                    continue
                cells = (_EVE.decode(line) if kind.event_type else _ZEEK.decode(line)).cells()
            except _FAULTS as error:
                problem = f"it is no Zeek connection or EVE flow on one line of JSON ({error})"
                on_bad_row(BadRow.at(name, number, problem))
            else:
                yield number, cells

    return Table(name, HEADER, ",", rows(), ['{"event_type": "heading"}'])


def zeek_table(name: str, top: list[Line], lines: Iterable[Line], on_bad_row: OnBadRow) -> Table:
    """With labels if the log has them, as IoT-23's does."""
    labelled = any(line.startswith(_FIELDS) and LABEL in line.lower().split() for _, line in top)
    heading = ["#separator \\x09"]

    def rows() -> Iterator[Row]:
        fields: list[str] = []
        for number, line in lines:
            if line.startswith(_FIELDS):  # joined logs repeat it, and may change it
                fields, heading[:] = _fields(name, line), [line]
            elif line.strip() and not line.startswith("#"):
                try:
                    record = _record(fields, line)
                    cells = msgspec.convert(record, ZeekConnection, strict=False).cells()
                except _FAULTS as error:
                    on_bad_row(BadRow.at(name, number, error))
                else:
                    yield number, [*cells, _label(record)] if labelled else cells

    return Table(name, [*HEADER, LABEL] if labelled else HEADER, ",", rows(), heading)


def _fields(name: str, line: str) -> list[str]:
    fields = line.lower().split()[1:]
    if missing := [each for each in _NEEDED if each not in fields]:
        raise InvalidInput(f"{name} has no field {missing[0]!r}; give Zeek's conn.log, with tabs")
    return fields


def _record(fields: list[str], line: str) -> dict[str, str]:
    cells = line.rstrip("\r\n").split("\t")
    if len(cells) < len(fields):  # IoT-23 appends its labels with spaces
        cells += cells.pop().split()
    if len(cells) < len(fields) or any(map(str.strip, cells[len(fields) :])):
        raise ValueError(f"it has {len(cells)} cells where {_FIELDS} names {len(fields)}")
    pairs = zip(fields, map(str.strip, cells), strict=False)
    return {name: cell for name, cell in pairs if cell not in _UNSET}


def _label(record: dict[str, str]) -> str:
    return record.get("detailed-label") or record.get(LABEL, "")
