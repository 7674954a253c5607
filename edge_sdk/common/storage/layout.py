"""What a fleet's folder and a device's lay out alike."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from protocol.model.encoder import Flows

MODEL_FILE = "model.rescind"
KEY_FILE = "coordinator.pub"


def receipt_path(folder: Path, request: int) -> Path:
    return folder / "receipts" / f"request-{request}.json"


def packed(flows: Flows) -> Iterator[tuple[bytes, bytes]]:
    numbers = map(np.ndarray.tobytes, flows.numbers.astype("<f4"))
    return zip(numbers, map(msgspec.msgpack.encode, flows.words.tolist()), strict=True)
