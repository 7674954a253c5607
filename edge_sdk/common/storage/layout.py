"""What a fleet's folder and a device's lay out alike."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from protocol.model.encoder import Flows

MODEL_FILE = "model.rescind"
KEY_FILE = "coordinator.pub"


def receipt_path(folder: Path, request: int) -> Path:
    return folder / "receipts" / f"request-{request}.json"


def packed(flows: Flows) -> Iterator[tuple[bytes, bytes]]:
    data, size = flows.numbers.astype("<f4", copy=False).tobytes(), 4 * flows.numbers.shape[1]
    numbers = (data[row * size : (row + 1) * size] for row in range(len(flows)))
    return zip(numbers, map(msgspec.msgpack.encode, flows.words.tolist()), strict=True)
