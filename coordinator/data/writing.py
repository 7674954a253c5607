"""Write flows as a CSV file that reads back to the same values."""

import csv
from pathlib import Path

from edge_sdk.readers.flows import FORMULA
from protocol.encoder import Flows, Schema


def write_flows(path: Path, schema: Schema, flows: Flows) -> Path:
    with open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*schema.numeric, *schema.categorical, schema.label])
        for numbers, words, label in zip(
            flows.numbers.tolist(), flows.words, flows.labels, strict=True
        ):
            writer.writerow([*(f"{x:.9g}" for x in numbers), *map(_inert, [*words, label])])
    return path


def _inert(text: str) -> str:
    return f"'{text}" if FORMULA.match(text) else text
