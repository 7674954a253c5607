"""A gateway program with Rescind inside: it trains with the fleet, and reports suspect hosts.

python gateway.py DEVICE_FOLDER conn.log
"""

import signal
import sys
import threading
from contextlib import suppress

from edge_sdk import Device


def main(folder: str, log: str) -> None:
    suspects: set[str | None] = set()
    # The agent runs for as long as the block does, and `follow` takes up each model that it gets.
    with Device(folder, on_model=lambda version: print("model", version, flush=True)) as device:
        for flow in device.follow(log, threading.Event(), on_bad_row=print):
            if flow.alert and flow.src_ip not in suspects:
                suspects.add(flow.src_ip)
                print(f"suspect {flow.src_ip}: {flow.label}, score {flow.score}", flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        main(*sys.argv[1:])
