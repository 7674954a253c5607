"""One hostile device, with the bound on each gradient's length and without it."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from msgspec.structs import replace

from benchmarks import measures
from benchmarks.simulator import Simulator
from benchmarks.suites.sites.spaces import SiteSpace
from benchmarks.workspace import Figures
from coordinator.audit import gate
from coordinator.service import judging, runs
from coordinator.training import aggregation
from coordinator.training.aggregation import Aggregate
from coordinator.training.metrics import predictions_on
from edge_sdk.agent import forest
from edge_sdk.agent.worker import Worker
from edge_sdk.store.folder import DeviceStore
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.model.tensors import Tensor
from protocol.receipts.inputs import Hasher
from protocol.wire.steps import Tallied, Tally, Train, Update

HONEST = "none"
ATTACKS = ("sign flip", "scaling", "inflated counts", "flipped labels")
_FACTORS = {"sign flip": -4, "scaling": 100}
_CLAIMED_ROWS = 1_000_000


class Scaling(Worker):
    def __init__(self, store: DeviceStore, factor: int) -> None:
        super().__init__(store)
        self._factor = factor

    def train(
        self, model: Model, step: Train, excluded: list[int], random: np.random.Generator
    ) -> Update:
        honest = super().train(model, step, excluded, random).delta.decode(model.graphs.parameters)
        return Update(Tensor.encode(honest * np.float32(self._factor), step.weights.codec))

    def tally(self, model: Model, step: Tally, excluded: list[int]) -> Tallied:
        honest = super().tally(model, replace(step, known=b""), excluded)
        scaled = honest.packed.unpack() * self._factor
        signed = forest.sign(self.store, model, step, Hasher.of(scaled, model.encoder))
        return replace(honest, packed=scaled.pack(), signed=signed)


BOUNDS: dict[str, Aggregate] = {
    "the median": aggregation.clipped_gradients,
    "nothing": partial(aggregation.weighted_within, np.inf),
}
DEFAULT = next(iter(BOUNDS))


def further_run(space: SiteSpace, trained: Path, attack: str, bound: str, rounds: int) -> Figures:
    """The run's own model, and whether the gate would have released it."""
    with space.scratch(trained) as copy, closing(Simulator(copy, space.seed)) as fleet:
        fleet.service.env.aggregate_gradients = BOUNDS[bound]
        _turn_hostile(space, fleet, attack)
        fleet.settle()
        with ungated() as rulings:
            fleet.train(rounds)
        after = measures.quality(space, fleet.model)["macro_f1"]
        others = [rows for name, rows in space.test_rows.items() if name != _hostile(space)]
        elsewhere = predictions_on(fleet.model, Flows.concatenate(others)).macro_f1()
    return {"macro_f1": after, "elsewhere": elsewhere, "released": 100 * (rulings == ["released"])}


@contextmanager
def ungated() -> Iterator[list[str]]:
    """Every run is released. The list gets what the gate would have ruled."""
    rulings, rule = list[str](), judging.rule_on

    def overrule(*arguments: Any, **options: Any) -> gate.Ruling:
        rulings.append(rule(*arguments, **options).outcome)
        return gate.Ruling("released")

    with patch.object(runs, "rule_on", overrule):
        yield rulings


def _hostile(space: SiteSpace) -> str:
    """The fourth largest site. The very largest hold classes that nobody else could teach."""
    return sorted(space.rows, key=lambda each: -len(space.rows[each]))[3]


def _turn_hostile(space: SiteSpace, fleet: Simulator, attack: str) -> None:
    name = _hostile(space)
    rows, classes = space.rows[name], fleet.model.classes.names
    if attack in _FACTORS:
        fleet.stop(name)
        fleet.start(name, partial(Scaling, factor=_FACTORS[attack]))
    elif attack != HONEST:  # inflated counts do harm only along with wrong labels
        labels = [classes[classes.index(label) - 1] for label in rows.labels]
        fleet.reimage(name, Flows(rows.numbers, rows.words, np.array(labels, object)))
    if attack == "inflated counts":
        with (device := fleet.devices[name]).change():
            device.database.execute("UPDATE rows SET copies = ?", _CLAIMED_ROWS // len(rows))
