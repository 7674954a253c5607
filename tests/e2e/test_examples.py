"""Each program in `examples/` does what it says."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from benchmarks.simulator import reconfigure
from coordinator import Coordinator
from coordinator.data.dataset import write_flows
from tests.sensors import connections, write_log
from tests.support import DATASET, SPLIT

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.long
def test_zeek_logs_become_a_fleet_whose_gateway_then_reports_a_host(shell, tmp_path):
    for kind in ("Benign", "Scan"):
        write_log(tmp_path / "captures" / f"{kind}.log", connections(300, kind))
    write_log(tmp_path / "north.log", connections(200, "Benign", first=1000))
    write_log(tmp_path / "south.log", connections(100, "Benign", first=2000), "json")

    said = shell.run(f"python {EXAMPLES}/zeek_fleet.py captures north.log south.log").stdout
    assert said.splitlines() == [
        "north stored 200 flows",
        "south stored 100 flows",
        "macro-F1 100.0",
        "forgetting shown: True",
    ]

    gateway = shell.start(f"python {EXAMPLES}/gateway.py north conn.log")
    write_log(tmp_path / "conn.log", connections(50, "Benign", "Scan", first=3000))
    shell.await_output(gateway, "suspect 10.0.0.66: Scan")
    assert (shell.stop(gateway), shell.output(gateway).count("suspect")) == ([0], 1)


@pytest.mark.long
def test_a_custom_model_founds_a_fleet(shell, tmp_path):
    write_flows(tmp_path / "flows.csv", DATASET.schema, SPLIT.coordinator)
    shell.run(f"python {EXAMPLES}/custom_model.py flows.csv")
    assert Coordinator(tmp_path / "fleet").status().model.macro_f1 > 80


@pytest.mark.long
def test_cameras_learn_a_head_on_features_and_forget_a_class(shell, tmp_path):
    random = np.random.default_rng(0)
    centres, names = random.normal(size=(4, 32)), np.array(["bus", "cat", "dog", "van"])
    for party in ("own", "gate", "yard"):
        labels = random.integers(4, size=800)
        features = np.maximum(0, centres[labels] + random.normal(0, 0.5, (800, 32)))
        np.savez(tmp_path / f"{party}.npz", x=features, y=labels, classes=names)

    said = shell.run(f"python {EXAMPLES}/image_fleet.py cat own.npz gate.npz yard.npz").stdout

    assert float(said.split()[1]) > 90
    assert "method: feddam" in said
    assert "to 0.0%" in said


@pytest.mark.long
def test_a_custom_method_removes_a_device(shell, templates, mosquitto, tmp_path):
    reconfigure(shutil.copytree(templates / "trained", tmp_path / "copy"), broker=mosquitto)

    said = shell.run(f"python {EXAMPLES}/custom_method.py copy/fleet d1").stdout

    assert said.startswith("removed by fade: ")
    shell.run(f"rescind-edge verify {said.split()[-1]} --dir copy/fleet --strict")
