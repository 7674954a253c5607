from contextlib import ExitStack

import pytest

from benchmarks.simulator import reconfigure
from coordinator import Coordinator
from edge_sdk import Device
from tests.coordinator.conftest import hasty, small_trees  # noqa: F401
from tests.e2e.conftest import mosquitto, shell, start_mosquitto  # noqa: F401
from tests.e2e.processes import until
from tests.releases import earlier


@pytest.fixture(scope="session", params=earlier.RELEASES)
def old_edge(request, tmp_path_factory):
    """The command line that starts an earlier release's `rescind-edge`."""
    return earlier.install(request.param, tmp_path_factory.mktemp("release"))


@pytest.fixture
def with_old_device(old_edge, shell, mosquitto):  # noqa: F811
    """with_old_device(simulator) moves that fleet to a real broker, where today's code serves it
    and runs its agents. It returns the `Coordinator`, and an `OldDevice` that has just joined.
    """
    with ExitStack() as stack:

        def serve(simulator):
            simulator.close()
            reconfigure(simulator.folder, broker=mosquitto)
            fleet = stack.enter_context(Coordinator(simulator.folder / "fleet"))
            for name in simulator.agents:
                stack.enter_context(Device(simulator.devices[name].folder))
            until(lambda: fleet.status().online == len(simulator.agents), "today's agents")
            return fleet, earlier.OldDevice(shell, old_edge, fleet, "old")

        yield serve
