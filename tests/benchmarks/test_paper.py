"""The papers' protocols, on rows that are too few for their figures to mean anything."""

import dataclasses

import numpy as np
import pytest

from benchmarks.results import Trial
from benchmarks.simulator import Simulator
from benchmarks.suites import paper
from benchmarks.suites.paper import withdrawals
from benchmarks.workspace import Workspace, model_of
from coordinator.data.dataset import write_flows
from coordinator.models.neural.network import TorchEngine
from edge_sdk.common.learning.runtime import runtime_for
from tests.support import DATASET, RECIPE


@pytest.fixture
def spaces(tmp_path):
    data = write_flows(tmp_path / "flows.csv", DATASET.schema, DATASET.flows)
    found = paper.workspaces(Workspace(data, 42, tmp_path / "trial"), first_seed=True)
    for space in found:
        space.folder.mkdir()
    return [dataclasses.replace(space, recipe=RECIPE) for space in found]


def test_the_split_is_70_10_20_over_ten_devices(spaces):
    split = spaces[0].split
    sizes = sum(map(len, split.devices)), len(split.coordinator), len(split.test)

    assert len(split.devices) == 10
    assert np.array(sizes) / len(DATASET.flows) == pytest.approx([0.7, 0.1, 0.2], abs=0.01)


def test_the_report_sets_the_papers_figure_beside_ours_and_its_targets_can_fail():
    honest = {"arfu": {"macro_f1": 50}, "Retrain": {"macro_f1": 55}}
    attacked = {"BadUnlearn, arfu": {"BadUnlearn": 9}, "Retrain": {"BadUnlearn": 2}}
    trials = [Trial("flows, f = 0", 1, honest), Trial("flows, f = 0.1", 1, attacked)]

    assert "| Retrain | 55.0 (87.3) |" in paper.describe(trials, None)
    assert [(t.value, t.met) for t in paper.targets(trials) if t.value] == [(-5, False), (7, False)]


@pytest.mark.long
def test_devices_compute_with_torch_where_the_suite_asks_for_it(spaces):
    space = dataclasses.replace(spaces[1], devices=3, skew=5.0)
    with paper.on_torch(space):
        assert isinstance(runtime_for(model_of(space.founded()).graphs), TorchEngine)
        trained = space.stage("trained", space.joined(), lambda fleet: fleet.train(1, hold=True))
        arms = withdrawals._Attacked(space, 1).arms()

        assert 0 <= arms["BadUnlearn, PGA"]()["BadUnlearn"] <= 100

    fleet = Simulator(trained, seed=1)
    assert len(fleet.store.ledger.owners("draft")) == 4  # the house, and every device
    fleet.close()
