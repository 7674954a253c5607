"""The flows that an operator brings. They are never stored."""

from edge_sdk.common.readers.sources import Source, read
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows, Schema

MOST_FLOWS = 10_000


def read_sample(source: Source, schema: Schema) -> tuple[Flows, list[int]]:
    """With their lines."""
    parts, lines = [], list[int]()
    for batch in read(source, schema):
        parts.append(batch.flows)
        if len(lines := lines + batch.lines) > MOST_FLOWS:
            raise InvalidInput(f"give at most {MOST_FLOWS:,} flows; a handful will do")
    if not lines:
        raise InvalidInput("there is no flow in it; give some that the model got wrong")
    return Flows.concatenate(parts), lines
