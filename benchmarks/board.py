"""What the SDK costs on this machine's one core. It needs only the device install."""

import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.one_task import train_step
from coordinator.data.dataset import write_flows
from edge_sdk import Device
from edge_sdk.common.learning import aux_head, training
from edge_sdk.common.learning.aux_head import Frozen
from edge_sdk.common.learning.runtime import runtime_for, runtime_of
from edge_sdk.common.learning.training import MOST_IN_MEMORY, Examples
from edge_sdk.detection.remembering import flush_all
from edge_sdk.store.folder import DeviceStore, Profile
from protocol.errors import RescindError
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.model.tensors import Tensor
from protocol.wire.steps import Overwrite, Target

STEP, AUX, FLOW, LATENCY = (
    "training step, ms",
    "aux-head step, µs",
    "a flow in a file, µs",
    "one flow, ms",
)
START, MEMORY = "start-up, ms", "peak memory, MiB"
FLOORS = {
    STEP: "four operations for each weight and row, at this core's matrix rate",
    AUX: "its four matrix products",
    FLOW: "the model's graph alone",
    LATENCY: "the model's graph alone",
    START: "Python with the libraries",
    MEMORY: "Python with the libraries",
}
CLI = "from edge_sdk.cli import main; main()"
_LIBRARIES = "import numpy, onnxruntime, paho.mqtt.client, cryptography.x509, sqlite3, click"
_PEAK = (
    "import atexit, sys; "
    "atexit.register(lambda: print(open('/proc/self/status').read(), file=sys.stderr)); "
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
_GRAPH_SECONDS = 0.3  # for which a file of flows is sized
_TURNS = 15


class Cost(NamedTuple):
    found: float
    floor: float


class Spent(NamedTuple):
    seconds: float
    mebibytes: float


def in_a_process(folder: Path) -> dict[str, Cost]:
    """`measure`, with the libraries held to one thread from their start."""
    command = [sys.executable, "-m", __name__, str(folder)]
    done = subprocess.run(command, env=os.environ | _ONE_THREAD, capture_output=True, check=False)
    if done.returncode:
        raise RescindError(done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return msgspec.json.decode(done.stdout, type=dict[str, Cost])


def measure(folder: Path) -> dict[str, Cost]:
    """On a twin of the device that has its model and made-up rows, so nothing of it changes."""
    with twin_of(folder) as (twin, model):
        flows = _made_up(model, MOST_IN_MEMORY)
        costs = _steps(model, flows) if model.graphs.batch else {}
        costs |= _detection(twin.folder, model, flows)
        libraries = [spend(_LIBRARIES) for _ in range(5)]
        file = write_flows(twin.folder / "one.csv", model.encoder.schema, flows[:1])
        starts = [spend(CLI, "detect", file, "--dir", twin.folder) for _ in range(5)]
        costs[START] = Cost(1e3 * min(starts).seconds, 1e3 * min(libraries).seconds)
        if model.graphs.batch:
            Device(twin.folder).add(write_flows(file, model.encoder.schema, flows))
            task = "import edge_sdk.cli, benchmarks.one_task as t; t.train_once(sys.argv[1])"
            costs[MEMORY] = Cost(spend(task, twin.folder).mebibytes, libraries[0].mebibytes)
        return costs


@contextmanager
def twin_of(folder: Path) -> Iterator[tuple[DeviceStore, Model]]:
    store = DeviceStore(folder)
    with closing(store.database):
        model, fleet = store.model(), store.profile.fleet
    if model is None or model.encoder.schema.shape:
        raise RescindError(f"{folder} needs a model of flows; let `rescind-edge run` fetch it")
    with tempfile.TemporaryDirectory() as name:
        twin = DeviceStore(Path(name), Profile("twin", fleet, secrets.token_bytes(32)))
        with closing(twin.database):
            twin.install(model)
            yield twin, model


def spend(code: str, *arguments: str | Path) -> Spent:
    """Of a new Python, from its start to its end."""
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _PEAK + code, *arguments], env=os.environ | _ONE_THREAD,
        stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, check=False,
    )  # fmt: skip
    if done.returncode:
        raise RescindError(done.stderr.partition("Name:")[0].strip())
    peak = int(done.stderr.partition("VmHWM:")[2].split()[0]) / 1024
    return Spent(time.perf_counter() - started, peak)


def seconds_of(work: Callable[[], object]) -> float:
    """The median of five spells of at least 0.2 s."""
    timer = timeit.Timer(work)
    times, _ = timer.autorange()
    return statistics.median(timer.repeat(5, times)) / times


def _made_up(model: Model, count: int) -> Flows:
    random, encoder = np.random.default_rng(0), model.encoder
    schema = encoder.schema
    if encoder.forest:  # it holds no values of real flows
        numbers = list(random.lognormal(3, 3, (len(schema.numeric), count)).astype(np.float32))
    else:
        numbers = [random.choice(np.frombuffer(q.knots, "<f4"), count) for q in encoder.quantiles]
    known = [each.words for each in encoder.vocabularies] or [[]] * len(schema.categorical)
    words = [random.choice(each or [""], count).tolist() for each in known]
    labels = np.array(model.classes.names, object)[random.choice(model.classes.live, count)]
    return Flows(np.stack(numbers, 1), np.array(words, object).reshape(-1, count).T, labels)


def _steps(model: Model, flows: Flows) -> dict[str, Cost]:
    engine, graphs, random = runtime_for(model.graphs), model.graphs, np.random.default_rng(0)
    labels = random.choice(model.classes.live, 512)
    rows = Examples(model.encoder.encode(flows[:512]), labels, np.ones_like(labels))
    train = train_step(model, 40 if graphs.parameters < 500_000 else 2)
    step = seconds_of(lambda: training.train(engine, rows, train, random)) / train.steps
    square = random.random((512, 512), np.float32)
    rate = 2 * 512**3 / seconds_of(lambda: square @ square)

    frozen, target = Frozen.of(engine, model.weights, rows), model.classes.live[-1]
    overwrite = Overwrite(Tensor("int8", b""), Target(label=target), 1.0, 100, 0.01, 0.3)
    sides = frozen[labels != target], frozen[labels == target]
    aux = seconds_of(lambda: aux_head.overwrite(*sides, model.classes, overwrite, random))
    features = frozen.examples.inputs[: aux_head.BATCH]
    head = np.ones((graphs.features, len(model.classes.names)), np.float32)
    products = 2 * seconds_of(lambda: (features @ head).T @ features)
    return {
        STEP: Cost(1e3 * step, 1e3 * 4 * graphs.parameters * graphs.batch / rate),
        AUX: Cost(1e6 * aux / overwrite.steps, 1e6 * products),
    }


def _detection(folder: Path, model: Model, flows: Flows) -> dict[str, Cost]:
    engine, device, schema = runtime_of(model), Device(folder), model.encoder.schema
    inputs = model.encoder.encode(flows[:256])
    graph = seconds_of(lambda: engine.predict(model.weights, inputs)) / len(inputs)
    some = flows[: max(256, int(_GRAPH_SECONDS / graph))]
    file = write_flows(folder / "flows.csv", schema, some)
    each = seconds_of(lambda: [msgspec.json.encode(d) for d in device.detect(file) if d.alert])
    return {
        FLOW: Cost(1e6 * each / len(some), 1e6 * graph),
        LATENCY: _latency(device, model, flows[:256]),
    }


def _latency(device: Device, model: Model, flows: Flows) -> Cost:
    """Processor time, with the writes for `label`. The sides take turns, as speeds drift."""
    engine, schema = runtime_of(model), model.encoder.schema
    names, inputs = [*schema.numeric, *schema.categorical], model.encoder.encode(flows)
    records = [
        dict(zip(names, [*numbers, *words], strict=True))
        for numbers, words in zip(flows.numbers.tolist(), flows.words, strict=True)
    ]
    rows, turns = list(inputs[:, None]), []
    for _ in range(_TURNS):
        started = time.process_time()
        for record in records:
            device.score(record)
        flush_all()
        scored = time.process_time()
        for row in rows:
            engine.predict(model.weights, row)
        turns.append([scored - started, time.process_time() - scored])
    found, floor = sorted(turns, key=lambda turn: turn[0] / turn[1])[_TURNS // 2]
    return Cost(1e3 * found / len(flows), 1e3 * floor / len(flows))


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(msgspec.json.encode(measure(Path(sys.argv[1]))))
    except RescindError as error:
        sys.exit(str(error))
