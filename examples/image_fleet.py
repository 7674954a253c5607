"""A fleet of cameras learns a head on a pretrained backbone, and then forgets a class by FedDAM.

python image_fleet.py CLASS OWN.npz CAMERA.npz CAMERA.npz...

Each file has labelled features from `embed_images.py`. The first is the coordinator's.
"""

import sys
from contextlib import ExitStack
from pathlib import Path

from torch import Tensor, nn

from coordinator import Coordinator
from edge_sdk import Device


class Restored(nn.Module):
    """Rescind maps a file's range to [-1, 1]. These features began at zero, and are sparse."""

    def forward(self, inputs: Tensor) -> Tensor:
        return 16 * nn.functional.normalize(inputs + 1)


def head(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(Restored(), nn.Linear(shape[0], classes))


def main(unwanted: str, own: Path, *files: Path) -> None:
    fleet = Coordinator.create("fleet", own, model="image_fleet:head", broker="embedded")
    with fleet, ExitStack() as agents:
        for file, ticket in zip(files, fleet.enroll(*(file.stem for file in files)), strict=True):
            camera = agents.enter_context(Device.join(ticket, file.stem))
            camera.add(file)
            camera.doctor()  # returns once the coordinator knows of the rows
        print("macro-F1", fleet.train(rounds=10).curve[-1])
        removal = fleet.forget(label=unwanted).removal
    print("method:", removal.method)
    for check in removal.checks:
        print(f"{check.name}: {check.summary}")


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
