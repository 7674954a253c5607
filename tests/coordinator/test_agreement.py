"""Real captures, as Zeek and as Suricata logged them. With `-s` this prints its figures."""

import dataclasses
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest

from benchmarks.simulator import Simulator
from coordinator.data.dataset import without_rows
from coordinator.demo.datasets import data_file
from edge_sdk.common.learning.inference import verdicts
from edge_sdk.common.readers.flows import read_flows
from protocol.model.encoder import Flows
from protocol.origins import address
from tests.support import require

# Each is a class of its own, which is harder than to tell the scan from the rest.
CAPTURES = {
    "iot23-hue": "Benign", "nmap": "Scan", "zeek-dhcp": "DHCP", "zeek-ftp4": "FTP",
    "zeek-ftp6": "FTP", "zeek-wikipedia": "Web",
}  # fmt: skip
SENSORS = {"Zeek": "zeek-conn.log", "Suricata": "suricata-eve.json"}
DATASET = without_rows(list(CAPTURES.values()))


def logged(file):
    """The flows, and their places under each connection's ends and start."""
    parts, places = [], defaultdict(list)
    for capture, label in CAPTURES.items():
        path = data_file(f"captures/{capture}/{file}")
        require(path.exists(), f"captures/{capture} in RESCIND_DATA")
        for batch in read_flows(path, DATASET.schema):
            for place, seen in enumerate(batch.origins, sum(map(len, parts))):
                ends = (
                    (address(seen.src_ip), seen.src_port),
                    (address(seen.dest_ip), seen.dest_port),
                )
                start = "" if capture.startswith("zeek") else seen.time  # those logs mask it
                places[capture, frozenset(ends), start].append(place)
            labels = np.full(len(batch.flows), label, object)
            parts.append(dataclasses.replace(batch.flows, labels=labels))
    return Flows.concatenate(parts), places


@pytest.mark.long
@pytest.mark.parametrize("teacher", SENSORS)
def test_a_forest_from_one_sensor_gives_the_others_flows_the_same_class(tmp_path, teacher):
    (zeek, in_zeek), (suricata, in_suricata) = map(logged, SENSORS.values())
    both = np.array(
        [p for key in in_zeek for p in zip(in_zeek[key], in_suricata[key], strict=False)]
    )
    with closing(Simulator.create(tmp_path, DATASET, seed=1, model="forest")) as fleet:
        fleet.join("site", zeek if teacher == "Zeek" else suricata)
        fleet.settle()
        fleet.train()
        model = fleet.model

    ours, theirs = zeek[both[:, 0]], suricata[both[:, 1]]
    equal = (ours.numbers == theirs.numbers).all(1) & (ours.words == theirs.words).all(1)
    found = verdicts(model, ours)
    same, right = (
        found == verdicts(model, theirs),
        np.array(model.classes.names)[found] == ours.labels,
    )
    print(f"\n{len(both)} of {len(zeek)} and {len(suricata)} in both, {equal.sum()} equal")
    print(f"trained on {teacher}: {same.mean():.2%} the same class, {right.mean():.2%} right")
    assert len(both) > 0.9 * len(zeek)
    assert right.mean() > 0.9  # a model with one answer would agree with itself
    assert same.mean() >= 0.98
