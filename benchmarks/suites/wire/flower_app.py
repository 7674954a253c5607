"""Flower's side of the rounds. Flower's own Python runs this file, so it imports nothing of ours.

As a program it is the gRPC server or client, and as a module the app of a SuperLink.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient, start_client
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg as GrpcFedAvg
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

_BLOCK = 256

server = ServerApp()
client = ClientApp()


def _plan() -> dict[str, Any]:
    return dict(json.loads(os.environ["RESCIND_FLOWER_PLAN"]))


def _marker() -> Iterator[None]:
    """Steps at the end of each round, and before the first. The clock is the whole machine's."""
    plan, spans = _plan(), []
    for _ in range(plan["rounds"]):
        time.sleep(plan["pause"])
        start = time.monotonic()
        yield
        spans.append((start, time.monotonic()))
    Path(plan["folder"], "spans.part").write_text(json.dumps(spans))
    Path(plan["folder"], "spans.part").rename(Path(plan["folder"], "spans.json"))
    yield


def _start() -> list[np.ndarray]:
    return [np.random.default_rng(0).random(_plan()["values"], np.float32)]


def _main(grid: Any, _: Any) -> None:
    marks, devices = _marker(), _plan()["devices"]
    FedAvg(fraction_evaluate=0, min_train_nodes=devices, min_available_nodes=devices).start(
        grid, ArrayRecord(_start()), _plan()["rounds"], evaluate_fn=lambda *_: next(marks)
    )


def _train(message: Any, _: Any) -> Any:
    """An echo would not travel, since the SuperLink holds those arrays already."""
    arrays = message.content["arrays"].to_numpy_ndarrays()
    moved = [each + np.random.default_rng().random(1, np.float32) for each in arrays]
    reply = {"arrays": ArrayRecord(moved), "metrics": MetricRecord({"num-examples": 1})}
    return Message(RecordDict(reply), reply_to=message)


server.main()(_main)
client.train()(_train)


class _Echo(NumPyClient):  # type: ignore[misc]
    def fit(self, parameters: Any, config: Any) -> Any:
        return parameters, 1, {}


def _pack(values: np.ndarray) -> list[np.ndarray]:
    """Rescind's int8: a float16 peak for each block, and then a byte for each value."""
    blocks = np.pad(values, (0, -len(values) % _BLOCK)).reshape(-1, _BLOCK)
    peaks = np.abs(blocks).max(axis=1).astype(np.float16)
    levels = np.rint(blocks * (127 / peaks.astype(np.float32))[:, None]).clip(-127, 127)
    return [np.concatenate([peaks.view(np.int8), levels.astype(np.int8).ravel()[: len(values)]])]


def _unpack(arrays: list[np.ndarray], size: int) -> np.ndarray:
    peaks = arrays[0][:-size].view(np.float16).astype(np.float32)
    return np.asarray(arrays[0][-size:] * np.repeat(peaks / 127, _BLOCK)[:size])


class _Recode(NumPyClient):  # type: ignore[misc]
    def fit(self, parameters: Any, config: Any) -> Any:
        return _pack(_unpack(parameters, _plan()["values"])), 1, {}


class _RecodingFedAvg(GrpcFedAvg):  # type: ignore[misc]
    def aggregate_fit(self, number: int, results: Any, failures: Any) -> Any:
        sent = (parameters_to_ndarrays(result.parameters) for _, result in results)
        mean = np.mean([_unpack(arrays, _plan()["values"]) for arrays in sent], axis=0)
        return ndarrays_to_parameters(_pack(mean)), {}


def _over_grpc(role: str, address: str) -> None:
    plan, marks = _plan(), _marker()
    authority, certificate, key = (Path(plan["folder"], name).read_bytes() for name in plan["tls"])
    if role == "client":
        party = _Recode() if plan["int8"] else _Echo()
        start_client(server_address=address, client=party.to_client(), root_certificates=authority)
        return
    strategy = (_RecodingFedAvg if plan["int8"] else GrpcFedAvg)(
        fraction_evaluate=0,
        min_fit_clients=plan["devices"],
        min_available_clients=plan["devices"],
        initial_parameters=ndarrays_to_parameters(_pack(*_start()) if plan["int8"] else _start()),
        evaluate_fn=lambda *_: next(marks),
    )
    start_server(
        server_address=address,
        config=ServerConfig(plan["rounds"]),
        strategy=strategy,
        certificates=(authority, certificate, key),
    )


if __name__ == "__main__":
    _over_grpc(*sys.argv[1:])
