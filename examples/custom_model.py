"""Found a fleet on a torch module of your own. Its devices need neither torch nor this file.

python custom_model.py flows.csv

It does the same as `rescind init fleet --data flows.csv --model custom_model:detector`.
"""

import sys

from torch import nn

from coordinator import Coordinator


def detector(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(shape[0], 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.1),
        nn.Linear(96, classes),
    )  # fmt: skip


if __name__ == "__main__":
    # By name, since `rescind serve` imports it again.
    fleet = Coordinator.create(
        "fleet", sys.argv[1], model="custom_model:detector", broker="embedded"
    )
    print("macro-F1", fleet.status().model.macro_f1)
