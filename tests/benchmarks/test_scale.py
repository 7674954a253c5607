"""The stand-ins must answer whatever today's coordinator asks, or the suite waits for ever."""

import pytest

from benchmarks.suites import scale
from benchmarks.workspace import Workspace
from coordinator.data.dataset import write_flows
from tests.support import DATASET, RECIPE


@pytest.mark.long
def test_a_small_crowd_trains_and_every_request_gets_its_receipt(tmp_path):
    data = write_flows(tmp_path / "flows.csv", DATASET.schema, DATASET.flows)
    space = Workspace(data, 1, tmp_path, recipe=RECIPE)

    assert scale.play(space, "memory", 12, together=4)["receipts"] == 4
