"""`python -m benchmarks.witness FOLDER`: the real agent, telling what it sends and installs."""

import sys
from pathlib import Path
from unittest.mock import patch

import msgspec
import numpy as np
from msgspec import Struct

from edge_sdk import Device
from edge_sdk.agent.worker import Worker
from edge_sdk.common.cli import logs
from edge_sdk.store.folder import DeviceStore
from protocol.crypto.keys import sha256
from protocol.model.manifest import Model
from protocol.model.tensors import Tensor
from protocol.wire.steps import Train, Update


class Sent(Struct, frozen=True, tag=True):
    start: bytes  # the digest of the weights that it trained from, which tells rounds apart
    delta: Tensor


class Installed(Struct, frozen=True, tag=True):
    digest: str


def _tell(news: Sent | Installed) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(news) + b"\n")
    sys.stdout.buffer.flush()


class _Worker(Worker):
    def train(
        self, model: Model, step: Train, excluded: list[int], random: np.random.Generator
    ) -> Update:
        update = super().train(model, step, excluded, random)
        _tell(Sent(sha256(step.weights.data), update.delta))
        return update


class _Store(DeviceStore):
    def install(self, model: Model) -> None:
        _tell(Installed(model.digest))
        super().install(model)


def main(folder: Path) -> None:
    logs.start("text")
    with (
        patch("edge_sdk.agent.loop.Worker", _Worker),
        patch("edge_sdk.device.DeviceStore", _Store),
        Device(folder) as device,
    ):
        device.wait()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
