"""Real sites' flows, split so that equal feature vectors stay on one side."""

import csv
import gzip
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from coordinator.data.dataset import Dataset
from coordinator.data.splitting import feature_groups
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows, Schema
from protocol.model.manifest import Classes

_LEAST_SITE_ROWS, _LEAST_CLASS_ROWS = 250, 200
_TEST_SHARE, _RARE_SHARE = 0.2, 0.03


@dataclass(frozen=True)
class SiteSet:
    schema: Schema
    benign: str
    home: str  # the site whose rows the coordinator holds, where a model needs some
    left_out: tuple[str, ...] = ()


def _both(sides: tuple[str, str], names: tuple[str, ...]) -> list[str]:
    return [f"{side}_{name}" for side in sides for name in names]


_VOLUMES = ("bytes", "pkts", "ip_bytes")
TON_IOT, IOT_23 = "sites/ton-iot-by-host.csv.gz", "sites/iot23-by-capture.csv.gz"
_SETS = {
    Path(TON_IOT).name: SiteSet(
        Schema(
            ["dst_port", "duration", "missed_bytes", *_both(("src", "dst"), _VOLUMES)],
            ["proto", "service", "conn_state"],
            "type",
        ),
        benign="normal",
        home="192.168.1.152",
        left_out=("outside", "other"),
    ),
    Path(IOT_23).name: SiteSet(
        Schema(
            ["duration", "missed_bytes", *_both(("orig", "resp"), _VOLUMES)],
            ["proto", "conn_state"],
            "label",
        ),
        benign="Benign",
        home="Malware-34-1",
    ),
}


@dataclass(frozen=True)
class SiteSplit:
    dataset: Dataset  # with the home site's training rows
    training: dict[str, Flows]
    test: dict[str, Flows]
    home: str


def is_site_set(path: Path) -> bool:
    return path.name in _SETS


def site_split(path: Path, seed: int, *, tuning: bool = False) -> SiteSplit:
    """For `tuning`, the test rows are left out, and a fifth of the others stand in for them."""
    known, (flows, sites) = _SETS[path.name], _read(path)
    vectors = feature_groups(Flows(flows.numbers, flows.words[:, :0], flows.labels))
    draw = np.random.default_rng(seed).random(vectors.max() + 1)[vectors]
    first = _TEST_SHARE * tuning
    last = first + _TEST_SHARE * (1 - first)
    names = sorted(set(sites))
    training = {name: flows[(sites == name) & (draw >= last)] for name in names}
    test = {name: flows[(sites == name) & (first <= draw) & (draw < last)] for name in names}
    labels = sorted(set(flows.labels))
    classes = Classes(labels, [labels.index(known.benign)])
    rare = [label for label in labels if np.mean(flows.labels == label) < _RARE_SHARE]
    dataset = Dataset(path.name, known.schema, training[known.home], classes, rare, {})
    return SiteSplit(dataset, training, test, known.home)


@cache
def _read(path: Path) -> tuple[Flows, np.ndarray]:
    """Each site's distinct rows, less small sites and classes."""
    known = _SETS[path.name]
    schema = known.schema
    with gzip.open(path, "rt", newline="") as file:
        lines = csv.reader(file)
        header = next(lines)
        wanted = ["site", schema.label, *schema.categorical, *schema.numeric]
        if missing := set(wanted) - set(header):
            raise InvalidInput(f"{path} lacks the columns {sorted(missing)}")
        places = list(map(header.index, wanted))
        rows = list(dict.fromkeys(tuple(line[place] for place in places) for line in lines))
    for column, least in enumerate((_LEAST_SITE_ROWS, _LEAST_CLASS_ROWS)):
        sizes = Counter(row[column] for row in rows)
        rows = [r for r in rows if sizes[r[column]] >= least and r[0] not in known.left_out]
    table, words = np.array(rows, object), 2 + len(schema.categorical)
    numbers = table[:, words:]
    numbers[np.isin(numbers, ["", "-"])] = 0
    return Flows(numbers.astype(np.float32), table[:, 2:words], table[:, 1]), table[:, 0]
