"""Remove a device by a method of your own. Rescind audits it, and escalates if it fails.

python custom_method.py FLEET_FOLDER DEVICE

This program serves the fleet meanwhile, so stop `rescind serve` first.
"""

import sys

import numpy as np

from coordinator import Coordinator, Workbench

STEPS = 300


def fade(bench: Workbench) -> np.ndarray:
    """Fade the device's entry out, while gradient descent holds the model's other answers."""
    weights, momentum = bench.weights, np.zeros_like(bench.weights)
    for left in np.linspace(1, 0, STEPS, dtype=np.float32):
        momentum = 0.9 * momentum + bench.gradient(weights)
        repair = 0.04 * momentum / np.linalg.norm(momentum)
        weights = weights - left * (2 * bench.entry / STEPS + repair)
    return weights


def main(folder: str, device: str) -> None:
    with Coordinator(folder, methods={"fade": fade}) as fleet:
        request = fleet.forget(devices=[device], method="fade")
    for attempt in request.escalations:
        print(f"not by {attempt.method}: {attempt.refusal}")
    if request.removal:
        print(f"removed by {request.removal.method}: {request.receipt}")


if __name__ == "__main__":
    main(*sys.argv[1:])
