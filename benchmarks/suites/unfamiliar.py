"""`unfamiliar`: real sites that have labelled no attack, beside a pooled isolation forest."""

import dataclasses
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from sklearn.ensemble import IsolationForest
from sklearn.preprocessing import OneHotEncoder

from benchmarks import results
from benchmarks.results import Target, Trial
from benchmarks.suites.sites.quality import trained
from benchmarks.suites.sites.spaces import SiteSpace, with_model
from benchmarks.suites.sites.splits import IOT_23, TON_IOT, SiteSplit, is_site_set, site_split
from benchmarks.workspace import Figures, Workspace
from coordinator.data.dataset import write_flows
from edge_sdk import Device
from edge_sdk.common.readers.tables.cells import category
from edge_sdk.store.site_model import DEFAULT_BUDGET
from protocol.arrays import Mask
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows

DATA = (TON_IOT, IOT_23)
SEEDS = (1, 2, 3)
DEPLOYED, ISOLATION = "unfamiliar", "isolation forest"
_COLUMNS = {"detected": "Attacks detected, %", "false_alarms": "False alarms, %"}
_ENOUGH_ROWS = 100  # benign ones, for a site's own rate to mean something


class BenignSpace(SiteSpace):
    """The sites hold only their benign training rows."""

    @cached_property
    def sites(self) -> SiteSplit:
        whole = site_split(self.data, self.seed, tuning=self.tuning)
        classes = whole.dataset.classes
        name = classes.names[classes.benign[0]]
        benign = {
            site: _as_read(rows[rows.labels == name]) for site, rows in whole.training.items()
        }
        dataset = dataclasses.replace(whole.dataset, flows=benign[whole.home])
        test = {site: _as_read(rows) for site, rows in whole.test.items()}
        return SiteSplit(dataset, benign, test, whole.home)

    def is_attack(self, flows: Flows) -> Mask:
        classes = self.dataset.classes
        return np.asarray(flows.labels != classes.names[classes.benign[0]])


def workspaces(space: Workspace, first_seed: bool) -> list[Workspace]:
    if not is_site_set(space.data):
        raise InvalidInput(f"this suite runs on {' and '.join(DATA)}")
    return [BenignSpace(space.data, space.seed, space.folder)]


def measure(space: Workspace) -> dict[str, Figures]:
    if not isinstance(space, BenignSpace):
        raise TypeError("the suite makes its own workspaces")
    forest, arms = with_model(space, "forest"), {DEPLOYED: _deployed, ISOLATION: _isolation}
    return {name: space.figures(name, partial(arm, forest)) for name, arm in arms.items()}


def targets(trials: list[Trial]) -> list[Target]:
    found = []
    for data, group in results.by_data(trials).items():
        lead = results.paired(group, DEPLOYED, ISOLATION, "detected")
        alarms = results.values(group, DEPLOYED, "false_alarms")
        found += [
            results.target(f"{data}: points detected over the isolation forest", lead, ">", 0),
            results.target(f"{data}: false alarms, %", alarms, "<=", DEFAULT_BUDGET),
        ]
    return found


def describe(trials: list[Trial], out: Path) -> str:
    columns = _COLUMNS | {"worst_site": "At the worst site, %"}
    return "\n".join(
        f"## {data}\n\n{results.arms_table(group, (DEPLOYED, ISOLATION), columns)}"
        for data, group in results.by_data(trials).items()
    )


def _as_read(flows: Flows) -> Flows:
    """The simulator stores rows as they are given, while `detect` reads a file."""
    return dataclasses.replace(flows, words=np.vectorize(category, otypes=[object])(flows.words))


def _deployed(space: BenignSpace) -> Figures:
    """Each site's device reads its own test rows, with the limit that it has set itself."""
    alerts, rates = [], []
    with space.scratch(trained(space)) as copy:
        for name, rows in space.test_rows.items():
            file = write_flows(copy / "flows.csv", space.dataset.schema, rows)
            found = Device(copy / "devices" / name).detect(file, unfamiliar=True)
            alerts.append(np.array([each.alert for each in found], bool))
            if len(benign := alerts[-1][~space.is_attack(rows)]) >= _ENOUGH_ROWS:
                rates.append(100 * benign.mean())
    return _rates(space, np.concatenate(alerts)) | {"worst_site": max(rates, default=0)}


def _isolation(space: BenignSpace) -> Figures:
    """The best of four settings, by the test rows themselves."""
    rows, test = Flows.concatenate(space.split.devices), space.split.test
    words = OneHotEncoder(handle_unknown="ignore", sparse_output=False).fit(rows.words)
    tried = []
    for scale in (np.asarray, np.arcsinh):
        pooled, asked = (
            np.hstack([scale(each.numbers), words.transform(each.words)]) for each in (rows, test)
        )
        for sample in (256, 4096):
            forest = IsolationForest(max_samples=min(sample, len(rows)), random_state=space.seed)
            tried.append(_cut(space, -forest.fit(pooled).score_samples(asked)))
    return max(tried, key=lambda figures: figures["detected"])


def _cut(space: BenignSpace, scores: np.ndarray) -> Figures:
    """Where the benign test rows just keep the budget, which no real fleet could know."""
    benign = scores[~space.is_attack(space.split.test)]
    return _rates(space, scores > np.quantile(benign, 1 - DEFAULT_BUDGET / 100, method="higher"))


def _rates(space: BenignSpace, alerts: Mask) -> Figures:
    attacks = space.is_attack(space.split.test)
    return {"detected": 100 * alerts[attacks].mean(), "false_alarms": 100 * alerts[~attacks].mean()}
