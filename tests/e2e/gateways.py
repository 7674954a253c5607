"""Many real agents in one process: `python -m tests.e2e.gateways dN...`, beside their tickets."""

import json
import sys
import threading
from pathlib import Path

from edge_sdk import Device
from tests.e2e.processes import until
from tests.sensors import connections


def live(name):
    (machine := Path(name)).mkdir()
    with Device.join(f"{name}.ticket", machine / "device", timeout=300) as device:
        until(lambda: device.status().model, "the first model")
        for kind in ("Benign", "Scan"):
            made = connections(10, kind, first=10 * int(name[1:]))
            device.add([json.loads(each.json()) for each in made], label=kind)
        threading.Event().wait()


if __name__ == "__main__":
    for each in sys.argv[1:]:
        threading.Thread(target=live, args=[each]).start()
