"""Real sensors' logs as sites, read as a gateway reads them."""

import dataclasses
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from coordinator.data.dataset import without_rows
from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.sources import read
from protocol.arrays import Mask
from protocol.model.encoder import Flows
from protocol.origins import address

BENIGN = "Benign"
DATASET = without_rows(["Scan", "Flood", "Malware"])
_IOT_23 = "formats/iot23-logs"  # beside the folder `days`
_UNJUDGED = ["Background", "Unknown"]
_ONE_HOST = "sme11-ubuntu"  # of two logs
# Logs without labels, and the hosts that their publishers name as attackers.
ATTACKERS = {
    "nmap-scans": ["172.16.1.11"],
    "westermo": ["198.18.134.99", "198.18.134.14"],
    "internet-server": [],
}
_HOUR, _DAY = 3600e6, 86_400e6  # microseconds


@dataclass(frozen=True)
class Log:
    flows: Flows  # in the order of their times

    @property
    def halves(self) -> tuple["Log", "Log"]:
        middle = len(self.flows) // 2
        return Log(self.flows[:middle]), Log(self.flows[middle:])

    @property
    def is_attack(self) -> Mask:
        return np.asarray(self.flows.labels != BENIGN)

    @property
    def days(self) -> float:
        """A silence counts as an hour at most, since the sensor may have been off."""
        times = self.flows.all_origins()[:, 0].astype(np.float64)
        return float(np.diff(times).clip(max=_HOUR).sum() / _DAY)


@cache
def labelled(folder: Path) -> dict[str, Log]:
    logs = {name: flows for name, flows in _read(folder).items() if name not in ATTACKERS}
    judged = {name: flows[~np.isin(flows.labels, _UNJUDGED)] for name, flows in logs.items()}
    return {
        name: _with_classes(flows, [_class_of(name, label) for label in flows.labels])
        for name, flows in judged.items()
    }


def unlabelled(folder: Path) -> dict[str, Log]:
    """Whatever a named attacker sent counts as an attack."""
    found = {}
    for name, flows in _read(folder).items():
        if name in ATTACKERS:
            attackers, sources = set(map(address, ATTACKERS[name])), flows.all_origins()[:, 1]
            found[name] = _with_classes(
                flows, ["Scan" if s in attackers else BENIGN for s in sources]
            )
    return found


def _with_classes(flows: Flows, classes: list[str]) -> Log:
    return Log(dataclasses.replace(flows, labels=np.array(classes, object)))


def _class_of(site: str, label: str) -> str:
    """The publishers' labels, in the classes that a fleet might have."""
    if label.lower() == "benign":
        return BENIGN
    if "DDoS" in label:
        return "Flood"
    # All that these hosts' labels call malicious came from scanners outside.
    return "Scan" if "Scan" in label or site.startswith("ctu-normal") else "Malware"


@cache
def as_written(folder: Path) -> dict[str, Batch]:
    """Each site's whole log, in the order of its lines, which are numbered from 0."""
    parts: dict[str, list[Batch]] = {}
    for file in sorted(f for each in (folder, folder.parent / _IOT_23) for f in each.glob("*.gz")):
        name = _ONE_HOST if file.name.startswith(_ONE_HOST) else file.name.partition(".")[0]
        parts.setdefault(name.lower(), []).extend(read(file, DATASET.schema))
    return {
        name: Batch(name, flows, list(range(len(flows))), [o for b in batches for o in b.origins])
        for name, batches in parts.items()
        for flows in [Flows.concatenate([batch.with_origins() for batch in batches])]
    }


def attacks_in(name: str, log: Batch) -> Mask:
    """A flow that its publisher has not judged is none."""
    if name in ATTACKERS:
        return np.isin([origin.src_ip for origin in log.origins], ATTACKERS[name])
    labels = log.flows.labels
    return np.array([e not in _UNJUDGED and _class_of(name, e) != BENIGN for e in labels], bool)


def _read(folder: Path) -> dict[str, Flows]:
    whole = {name: log.flows for name, log in as_written(folder).items()}
    return {n: f[np.argsort(f.all_origins()[:, 0], kind="stable")] for n, f in whole.items()}
