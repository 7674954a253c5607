"""`python -m benchmarks.witness FOLDER`: the real agent, telling what it sends and installs.

Before a step or an install it waits for as long as a trap of that name is set.
"""

import sys
import time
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
from protocol.wire.messages import Task
from protocol.wire.steps import Train, Update

INSTALL = "install"


class Sent(Struct, frozen=True, tag=True):
    start: bytes  # the digest of the weights that it trained from, which tells rounds apart
    delta: Tensor


class Installed(Struct, frozen=True, tag=True):
    digest: str


class Trapped(Struct, frozen=True, tag=True):
    step: str


News = Sent | Installed | Trapped


def trap_file(devices: Path, step: str) -> Path:
    return devices.with_name(f"trap-{step}")


def _tell(news: News) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(news) + b"\n")
    sys.stdout.buffer.flush()


def _pass_trap(store: DeviceStore, step: str) -> None:
    if (trap := trap_file(store.folder.parent, step)).exists():
        _tell(Trapped(step))
    while trap.exists():
        time.sleep(0.02)


class _Worker(Worker):
    def perform(self, task: Task) -> Struct:
        _pass_trap(self.store, msgspec.msgpack.decode(task.step)["t"])
        return super().perform(task)

    def train(
        self, model: Model, step: Train, excluded: list[int], random: np.random.Generator
    ) -> Update:
        update = super().train(model, step, excluded, random)
        _tell(Sent(sha256(step.weights.data), update.delta))
        return update


class _Store(DeviceStore):
    def install(self, model: Model) -> None:
        _pass_trap(self, INSTALL)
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
