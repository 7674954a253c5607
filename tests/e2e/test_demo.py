"""The demo, to its end."""

import pytest

from coordinator.data.dataset import write_flows
from coordinator.demo.datasets import synthetic_dataset


@pytest.mark.long
def test_it_ends_with_an_exact_removal_from_the_forest(shell, tmp_path):
    dataset = synthetic_dataset(2000, seed=1)
    write_flows(tmp_path / "flows.csv", dataset.schema, dataset.flows)
    shell.hide("torch", "onnxscript")
    assert "[coordinator]" in shell.refusal("rescind demo --dir demo")

    outcome = shell.json("rescind demo --data flows.csv --model exact --devices 3 --dir demo")

    last = outcome["proofs"][-1]
    assert (len(outcome["proofs"]), last["subject"], last["strength"]) == (4, "gateway-03", "exact")
    assert last["forgetting_shown"]
    assert shell.json("rescind status --dir demo/fleet")["network"] == "forest"
