"""`python -m benchmarks.idler run --dir FOLDER`: the real agent, with its training left out."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from edge_sdk import cli
from edge_sdk.common.learning import aux_head
from edge_sdk.common.learning.aux_head import Frozen
from edge_sdk.common.learning.runtime import Engine
from edge_sdk.common.learning.training import Examples
from protocol.arrays import Floats
from protocol.model.manifest import Classes
from protocol.model.tensors import Tensor
from protocol.wire.steps import Overwrite, Overwritten, Train

_NUDGE = np.float32(1e-4)


def _train(engine: Engine, _: Examples, step: Train, *__: object) -> Floats:
    return step.weights.decode(engine.graphs.parameters) * _NUDGE


def _overwrite(
    retained: Frozen, _: Frozen, __: Classes, step: Overwrite, *___: object
) -> Overwritten:
    head = aux_head.decode_head(step.head, retained)
    return Overwritten(Tensor.encode(head * _NUDGE + _NUDGE, step.head.codec))


@contextmanager
def without_training() -> Iterator[None]:
    with (
        patch("edge_sdk.common.learning.training.train", _train),
        patch("edge_sdk.common.learning.aux_head.overwrite", _overwrite),
    ):
        yield


if __name__ == "__main__":
    with without_training():
        cli.main()
