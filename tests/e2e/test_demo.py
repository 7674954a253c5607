"""The demo, to its end."""

import json
import re
import signal

import httpx
import psutil
import pytest

from coordinator.data.dataset import write_flows
from coordinator.demo.datasets import synthetic_dataset


@pytest.mark.long
def test_it_ends_with_an_exact_removal_from_the_forest_and_may_stay_in_the_console(shell, tmp_path):
    dataset = synthetic_dataset(2000, seed=1)
    write_flows(tmp_path / "flows.csv", dataset.schema, dataset.flows)
    shell.hide("torch", "onnxscript")
    assert "[coordinator]" in shell.refusal("rescind demo --dir demo")

    demo = shell.start(
        "rescind demo --data flows.csv --model exact --devices 3 --dir demo --console --json >out"
    )
    shell.await_output(demo, "Ctrl-C stops it")
    url, token = re.findall(r"http://\S+|(?<= )rescind_\S+", shell.output(demo))
    with httpx.Client(base_url=url, trust_env=False, follow_redirects=True, timeout=60) as visitor:
        assert "Sign out" in visitor.post("/sign-in", data={"token": token}).text
        assert all("the certificate" in visitor.get(f"/requests/{n}").text for n in (1, 2, 3, 4))
    started = psutil.Process(demo.pid).children()
    demo.send_signal(signal.SIGINT)
    assert demo.wait(120) == 0
    assert [process for process in started if process.is_running()] == []

    outcome = json.loads((tmp_path / "out").read_text())
    last = outcome["proofs"][-1]
    assert (len(outcome["proofs"]), last["subject"], last["strength"]) == (4, "gateway-03", "exact")
    assert last["forgetting_shown"]
    assert shell.json("rescind status --dir demo/fleet")["network"] == "forest"
