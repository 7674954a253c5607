"""Ctrl-C ends the demo and everything that it started."""

import os
import signal

import psutil
import pytest

from coordinator import Coordinator
from tests.e2e.processes import until


@pytest.mark.long
def test_ctrl_c_leaves_no_process_behind(shell, tmp_path):
    demo = shell.start("rescind demo --devices 3 --dir demo")
    shell.await_output(demo, "Starting the devices")
    fleet = Coordinator(tmp_path / "demo" / "fleet")
    until(lambda: fleet.status().training, "the training")
    agents = psutil.Process(demo.pid).children()

    try:
        os.kill(demo.pid, signal.SIGINT)  # to the demo alone, so it must stop the agents itself
        assert demo.wait(120) == 1
        assert len(agents) == 3
        assert [agent for agent in agents if agent.is_running()] == []
    finally:
        for agent in filter(psutil.Process.is_running, agents):
            agent.kill()
    assert not fleet.status().serving
    assert "SYNTHETIC" in shell.output(demo)
    assert "Traceback" not in shell.output(demo)
