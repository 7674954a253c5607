"""Many real agents in one process: `python -m tests.e2e.gateways [--idle] dN...`."""

import json
import sys
import threading
from pathlib import Path

from edge_sdk import Device
from tests.e2e.processes import until
from tests.sensors import connections


def live(name, is_idle):
    """It joins with the ticket that lies here, unless it has already."""
    (folder := Path(name, "device")).parent.mkdir(exist_ok=True)
    has_joined = folder.exists()
    with (
        Device(folder)
        if has_joined
        else Device.join(f"{name}.ticket", folder, timeout=300) as device
    ):
        for kind in () if is_idle else ("Benign", "Scan"):
            until(lambda: device.status().model, "the first model")
            made = connections(10, kind, first=10 * int(name[1:]))
            device.add([json.loads(each.json()) for each in made], label=kind)
        threading.Event().wait()


if __name__ == "__main__":
    for each in set(sys.argv[1:]) - {"--idle"}:
        threading.Thread(target=live, args=[each, "--idle" in sys.argv]).start()
