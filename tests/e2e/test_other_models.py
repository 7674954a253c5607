"""The CNN on arrays, and the exact model, with real processes over a real Mosquitto."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.simulator import Simulator, reconfigure
from coordinator.data.dataset import load_dataset, write_flows
from coordinator.store.records import Recipe
from tests.e2e.processes import serve, until
from tests.support import DATASET, SPLIT

COLOURS = ["red", "green", "blue", "grey"]


def write_images(path, count, seed):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % len(COLOURS)
    tints = 90 * np.eye(len(COLOURS), 3)[labels, None, None]
    images = (random.integers(160, size=(count, 16, 16, 3)) + tints).astype(np.uint8)
    np.savez(path, x=images, y=labels, classes=COLOURS)
    return path


def start_device(shell, name, data):
    shell.run(f"rescind enroll {name} --dir fleet && rescind-edge join {name}.ticket --dir {name}")
    shell.run(f"rescind-edge add {data} --dir {name}")
    agent = shell.start(f"rescind-edge run --dir {name}")
    until(lambda: all(row["rows"] for row in shell.json("rescind devices --dir fleet")), name)
    return agent


def detections(shell, data, name):
    lines = shell.run(f"rescind-edge detect {data} --all --dir {name}").stdout.splitlines()
    return [json.loads(line) for line in lines]


@pytest.mark.long
def test_a_device_trains_the_cnn_without_torch(shell, mosquitto, tmp_path):
    own = load_dataset(write_images(tmp_path / "own.npz", 200, seed=1))
    recipe = Recipe(warm_start_steps=1, local_steps=15)
    Simulator.create(tmp_path, own, seed=1, model="cnn", recipe=recipe).close()
    reconfigure(tmp_path, broker=mosquitto)
    serve(shell)
    agent = start_device(shell, "north", write_images(tmp_path / "north.npz", 200, seed=2))
    test = write_images(tmp_path / "test.npz", 40, seed=3)
    assert [found["class"] for found in detections(shell, test, "north")] != COLOURS * 10

    shell.run("rescind train --rounds 3 --dir fleet")

    assert [found["class"] for found in detections(shell, test, "north")] == COLOURS * 10
    libraries = Path(f"/proc/{agent.pid}/maps").read_text()
    assert ("onnxruntime" in libraries, "libtorch" in libraries) == (True, False)
    flows = write_flows(tmp_path / "flows.csv", DATASET.schema, SPLIT.test[:5])
    assert "takes .npz files" in shell.refusal(f"rescind-edge add {flows} --dir north")


def test_the_exact_model_returns_to_its_first_answers_when_its_device_is_removed(
    shell, mosquitto, tmp_path
):
    for name, rows in (("own", SPLIT.coordinator), ("north", SPLIT.devices[0])):
        write_flows(tmp_path / f"{name}.csv", DATASET.schema, rows)
    first = shell.json(f"rescind init fleet --data own.csv --model exact --broker {mosquitto}")
    serve(shell)
    agent = start_device(shell, "north", "north.csv")

    shell.run("rescind train --dir fleet")
    found = detections(shell, "north.csv", "north")
    assert np.mean([each["class"] for each in found] == SPLIT.devices[0].labels) > 0.9
    assert shell.json("rescind status --dir fleet")["model"]["digest"] != first["model"]["digest"]
    shell.stop(agent)
    request = shell.json("rescind forget --device north --yes --dir fleet")

    assert request["removal"]["after"]["digest"] == first["model"]["digest"]
    verify = f"rescind-edge verify {request['receipt']} --strict --model fleet/model.rescind"
    assert "Method: exact (exact)" in shell.run(f"{verify} --dir north").stdout
