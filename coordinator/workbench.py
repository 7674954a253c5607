"""What a user's own unlearning method works with."""

from collections.abc import Callable
from dataclasses import dataclass

from protocol.arrays import Floats


@dataclass(frozen=True)
class Workbench:
    """All vectors are flat float32 weights. A method returns those of the model to be audited.

    `gradient(weights)` is that of a loss which holds the model's answers on the coordinator's
    rows still. `train(weights, rate, steps)` is one federated round on the remaining devices.
    """

    weights: Floats  # of the model in service
    entry: Floats  # all that the leaving devices have added to them
    gradient: Callable[[Floats], Floats]
    train: Callable[[Floats, float, int], Floats]


Unlearn = Callable[[Workbench], Floats]
