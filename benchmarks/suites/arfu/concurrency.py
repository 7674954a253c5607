"""Three withdrawals over real MQTT: asked for together, or each after the last one's receipt."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from benchmarks import measures
from benchmarks.proxy import Line, proxy
from benchmarks.simulator import reconfigure
from benchmarks.suites.arfu.scene import Scene
from benchmarks.workspace import Figures, model_of
from coordinator import Coordinator
from coordinator.fleet.embedded_broker import embedded_broker, free_address
from edge_sdk import Device
from protocol.errors import RescindError

_ROUND_TRIP = 0.05
REQUESTS = 3
_TIMEOUT_SECONDS = 1800.0


def measure(scene: Scene, *, together: bool) -> Figures:
    """The coordinator sits beside the broker, and the devices are a round trip away."""
    with scene.space.scratch(scene.trained) as folder:
        with ExitStack() as stack:
            broker = free_address()
            stack.enter_context(embedded_broker(broker))
            far = stack.enter_context(proxy(broker, Line(_ROUND_TRIP)))
            reconfigure(folder, broker=broker, devices_broker=far)
            coordinator = stack.enter_context(Coordinator(folder / "fleet"))
            devices = {
                name: stack.enter_context(Device(folder / "devices" / name))
                for name in scene.space.rows
            }
            _await_online(coordinator, len(devices))
            started = time.perf_counter()
            with ThreadPoolExecutor(REQUESTS if together else 1) as pool:
                leaving = [devices[name] for name in scene.honest[:REQUESTS]]
                list(pool.map(lambda device: device.withdraw(timeout=_TIMEOUT_SECONDS), leaving))
            seconds = time.perf_counter() - started
            removals = [request.removal for request in coordinator.requests() if request.removal]
        return measures.quality(scene.space, model_of(folder), scene.honest[:REQUESTS]) | {
            "seconds": seconds,
            "by_method": 100 * sum(removal.method == "arfu" for removal in removals) / REQUESTS,
            "models": len({removal.after.version for removal in removals}),
        }


def _await_online(coordinator: Coordinator, devices: int) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while coordinator.status().online < devices:
        if time.monotonic() > deadline:
            raise RescindError("the devices did not come online")
        time.sleep(0.2)
