"""A trained fleet with the device that is to leave, honest or poisoned."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.simulator import Simulator
from benchmarks.suites.methods.lab import Lab, Lengths
from benchmarks.suites.sites.quality import train_and_promote
from benchmarks.workspace import Workspace, model_of
from coordinator.demo.script import most_common_attack
from coordinator.demo.trigger import Trigger
from edge_sdk.agent.worker import Worker
from edge_sdk.store.folder import DeviceStore
from protocol.arrays import Ints
from protocol.model.encoder import Flows
from protocol.model.manifest import Model
from protocol.wire.steps import Train, Update

_HOARDED = 0.8  # of the other devices' rows of the flipped class
_LENGTHS = "lengths.json"


@dataclass(frozen=True)
class Scene:
    trained: Path
    leaver: str
    trigger: Trigger | None = None
    flipped: str | None = None

    @property
    def lengths(self) -> Lengths:
        return msgspec.json.decode((self.trained / _LENGTHS).read_bytes(), type=Lengths)


def honest(space: Workspace) -> Scene:
    """The largest device leaves."""
    trained = space.stage("trained", space.founded(), partial(_train, rows=space.rows))
    return Scene(trained, max(space.rows, key=lambda name: len(space.rows[name])))


def poisoned(space: Workspace) -> Scene:
    """It plants a trigger, and holds most of the second most common attack, labelled benign."""
    pool, leaver = Flows.concatenate(space.split.devices), space.attackers[0]
    trigger = Trigger.choose(space.split.coordinator, model_of(space.founded()), space.seed)
    rest = pool[pool.labels != most_common_attack(space.dataset, pool)]
    flipped = most_common_attack(space.dataset, rest if len(trigger.on_attacks(rest)) else pool)
    random, rows, hoard = np.random.default_rng(space.seed), {}, []
    for name, flows in space.rows.items():
        taken = (flows.labels == flipped) & (
            (random.random(len(flows)) < _HOARDED) | (name == leaver)
        )
        rows[name] = flows[~taken]
        hoard.append(flows[taken])
    (mislabelled := Flows.concatenate(hoard)).labels[:] = trigger.benign[0]
    poison = trigger.poison(space.rows[leaver], space.seed)
    rows[leaver] = Flows.concatenate([rows[leaver], mislabelled, poison])
    trained = space.stage("trained", space.founded(), partial(_train, rows=rows))
    return Scene(trained, leaver, trigger, flipped)


class _Recorder(Worker):
    """Keeps what FedEraser needs of each update."""

    def __init__(self, store: DeviceStore, layers: list[Ints], lengths: list[list[float]]) -> None:
        super().__init__(store)
        self._layers, self._lengths = layers, lengths

    def train(
        self, model: Model, step: Train, excluded: list[int], random: np.random.Generator
    ) -> Update:
        update = super().train(model, step, excluded, random)
        delta = update.delta.decode(model.graphs.parameters)
        self._lengths.append([float(np.linalg.norm(delta[places])) for places in self._layers])
        return update


def _train(fleet: Simulator, rows: dict[str, Flows]) -> None:
    lengths: Lengths = {name: [] for name in rows}
    layers = list(Lab(fleet, "", lengths).layers.values())
    for name, flows in rows.items():
        fleet.join(name, flows)
        fleet.stop(name)
        fleet.start(name, partial(_Recorder, layers=layers, lengths=lengths[name]))
    train_and_promote(fleet)
    (fleet.folder / _LENGTHS).write_bytes(msgspec.json.encode(lengths))
