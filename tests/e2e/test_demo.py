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
def test_the_forest_needs_no_torch_and_may_stay_in_the_console(shell, tmp_path):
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
        assert all("the certificate" in visitor.get(f"/requests/{n}").text for n in (1, 2))
    started = psutil.Process(demo.pid).children()
    demo.send_signal(signal.SIGINT)
    assert demo.wait(120) == 0
    assert [process for process in started if process.is_running()] == []

    outcome = json.loads((tmp_path / "out").read_text())
    proofs = [(p["subject"], p["forgetting_shown"], p["recomputed"]) for p in outcome["proofs"]]
    assert proofs == [("gateway-01", True, False), ("10.0.0.7", True, True)]
    assert any("10.0.0.66" in finding for finding in outcome["findings"])
