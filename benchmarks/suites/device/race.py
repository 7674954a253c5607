"""`detect` with a forest, beside pandas with LightGBM."""

import dataclasses
import gzip
import itertools
import json
import resource
import statistics
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
from lightgbm import LGBMClassifier

from benchmarks import board, with_pandas
from benchmarks.simulator import Simulator
from benchmarks.workspace import Figures, Workspace
from coordinator.data.dataset import Dataset, load_dataset, write_flows
from coordinator.demo.datasets import data_file, split
from protocol.errors import RescindError
from protocol.model.encoder import Flows

FLOWS = 300_000
OURS, PANDAS, PARSING = "forest", "pandas and LightGBM", "only parsing"
_TURNS = 3
_ZEEK_LOGS = "formats/iot23-logs"
_WITH_PANDAS = "from benchmarks.with_pandas import Path, detect; detect(*map(Path, sys.argv[1:]))"

_PARSE = (
    "from edge_sdk.common.readers.flows import Schema, connections as c, read_flows; "
    "sum(1 for _ in read_flows(sys.argv[1], Schema(c.NUMERIC, c.CATEGORICAL, c.LABEL)))"
)
Run = Callable[[Path], object]


def on_csv(space: Workspace) -> Figures:
    dataset, folder = space.dataset, space.folder / "race-csv"
    folder.mkdir(exist_ok=True)
    taught, test = Flows.concatenate(space.split.devices), space.split.test
    write = partial(write_flows, schema=dataset.schema)
    many = Flows.concatenate([test] * (FLOWS // len(test) + 1))[:FLOWS]
    runs = {
        OURS: _ours(space, "csv", dataset),
        PANDAS: _pandas(dataset, write(folder / "taught.csv", flows=taught), taught),
    }
    return _timed(
        runs, write(folder / "many.csv", flows=many), write(folder / "one.csv", flows=test[:1])
    )


def on_zeek(space: Workspace) -> Figures:
    """Each is taught the very log that it then reads over and over."""
    logs = zeek_logs()
    (folder := space.folder / "race-zeek").mkdir(exist_ok=True)
    dataset, taught = load_dataset(logs), unlabelled_log(logs, folder / "taught.log", None)
    runs = {OURS: _ours(space, "zeek", dataset), PANDAS: _pandas(dataset, taught, dataset.flows)}
    runs[PARSING] = partial(board.spend, _PARSE)
    many, one = (unlabelled_log(logs, folder / f"{count}.log", count) for count in (FLOWS, 1))
    return _timed(runs, many, one)


def zeek_logs() -> list[Path]:
    if not (logs := sorted(data_file(_ZEEK_LOGS).glob("*.labeled.gz"))):
        raise RescindError(f"there is no {_ZEEK_LOGS} in RESCIND_DATA")
    return logs


def unlabelled_log(logs: list[Path], path: Path, count: int | None) -> Path:
    """As Zeek wrote them, before IoT-23's labels were appended."""
    texts = (gzip.decompress(log.read_bytes()).decode() for log in logs)
    lines = [line.split() for text in texts for line in text.splitlines()]
    fields = next(line for line in lines if line[0] == "#fields")[:-2]
    rows = ["\t".join(line[: len(fields) - 1]) for line in lines if not line[0].startswith("#")]
    chosen = itertools.islice(itertools.cycle(rows), count or len(rows))
    path.write_text("\n".join(["#separator \\x09", "\t".join(fields), *chosen, ""]))
    return path


def _trained(space: Workspace, name: str, dataset: Dataset) -> Path:
    """One of its devices."""

    def build(folder: Path) -> None:
        parts = split(dataset, space.devices, space.seed)
        own = dataclasses.replace(dataset, flows=parts.coordinator)
        with closing(Simulator.create(folder, own, space.seed, model="forest")) as fleet:
            for number, rows in enumerate(parts.devices):
                fleet.join(f"device-{number}", rows)
            fleet.settle()
            fleet.train()

    return space.built(f"race-{name}-fleet", build) / "devices/device-0"


def _ours(space: Workspace, name: str, dataset: Dataset) -> Run:
    device = _trained(space, name, dataset)
    return lambda file: board.spend(board.CLI, "detect", file, "--dir", device)


def _pandas(dataset: Dataset, taught: Path, flows: Flows) -> Run:
    words, classes = dataset.schema.categorical, dataset.classes
    is_attack = ~np.isin(flows.labels, [classes.names[index] for index in classes.benign])
    lean = LGBMClassifier(n_estimators=100, n_jobs=1, verbose=-1, random_state=0)
    booster = lean.fit(with_pandas.read(taught, words)[0], is_attack).booster_
    known = {"booster": booster.model_to_string(), "words": words}
    (model := taught.with_name("lightgbm.json")).write_text(json.dumps(known))
    return lambda file: board.spend(_WITH_PANDAS, file, model)


def _timed(runs: dict[str, Run], many: Path, one: Path) -> Figures:
    """Processor seconds of whole commands. They take turns, since a machine's speed drifts."""
    turns = [
        {
            f"{name}{suffix}": seconds(partial(run, file))
            for suffix, file in ((", start-up", one), ("", many))
            for name, run in runs.items()
        }
        for _ in range(_TURNS)
    ]
    return {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}


def seconds(command: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
