"""A training task in a process that loads nothing but what an agent does, for its memory."""

from pathlib import Path

import msgspec

from edge_sdk.agent.worker import Worker
from edge_sdk.store.folder import DeviceStore
from protocol.model.manifest import Model
from protocol.model.tensors import Tensor
from protocol.wire.messages import Task
from protocol.wire.steps import Train


def train_step(model: Model, steps: int) -> Train:
    return Train(
        Tensor.encode(model.weights, "int8"), steps, 1e-4, [100] * len(model.classes.names)
    )


def train_once(folder: str) -> None:
    store = DeviceStore(Path(folder))
    if model := store.model():
        step = msgspec.Raw(msgspec.msgpack.encode(train_step(model, 3)))
        Worker(store).perform(Task(0, model.version, 0, step))
