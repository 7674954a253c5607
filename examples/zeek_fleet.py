"""From Zeek's logs to a trained fleet and a receipt, on one machine.

python zeek_fleet.py CAPTURES GATEWAY.log GATEWAY.log...

CAPTURES is a folder with a conn.log for each class, named after it: Benign.log, Scan.log.
Each gateway's log is a day without attacks. The last gateway then withdraws.
"""

import sys
from contextlib import ExitStack
from pathlib import Path

from coordinator import Coordinator
from edge_sdk import Device, verify


def main(captures: Path, *logs: Path) -> None:
    fleet = Coordinator.create("fleet", captures, model="exact", broker="embedded")
    with fleet, ExitStack() as agents:
        for log, ticket in zip(logs, fleet.enroll(*(log.stem for log in logs)), strict=True):
            device = agents.enter_context(Device.join(ticket, log.stem))
            print(log.stem, "stored", device.add(log, label="Benign").rows, "flows")
            device.doctor()  # returns once the coordinator knows of the rows
        print("macro-F1", fleet.train().curve[-1])
        receipt = device.withdraw()
    print("forgetting shown:", verify(receipt, "fleet/coordinator.pub").forgetting_shown)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
