"""A trial's data and its cache, so that an interrupted suite resumes."""

import dataclasses
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from benchmarks.simulator import Simulator
from coordinator.data.dataset import Dataset, load_dataset
from coordinator.data.splitting import deal
from coordinator.demo.datasets import Split, among_devices, split
from coordinator.models import family_of
from coordinator.store.folder import Store
from coordinator.store.records import Recipe
from edge_sdk.common.cli.shell import say
from edge_sdk.common.readers.arrays import Arrays
from edge_sdk.common.storage.files import write_atomically
from protocol.errors import RescindError
from protocol.model.encoder import Flows
from protocol.model.manifest import Model

Figures = dict[str, float]

_load = cache(load_dataset)


@dataclass(frozen=True)
class Workspace:
    data: Path
    seed: int
    folder: Path
    devices: int = 10
    skew: float = 0.5
    model: str = "edge"
    recipe: Recipe = dataclasses.field(default_factory=lambda: family_of("edge").recipe("edge"))
    own_share: float = 1.0  # of the coordinator's rows, those that it keeps
    setting: str = ""  # tells a suite's kinds of trial apart
    compute: str = "cpu"

    @property
    def dataset(self) -> Dataset:
        return _load(self.data)

    @property
    def title(self) -> str:
        if self.data.is_dir():  # its files need not be of one form
            return self.data.name
        skew = f", Dirichlet {self.skew:g}" if self.dataset.schema.shape else ""
        return Path(self.dataset.name).name + skew

    @cached_property
    def split(self) -> Split:
        if self.dataset.schema.shape:
            return self._array_split()
        whole = split(self.dataset, self.devices, self.seed, skew=self.skew)
        shares, random = [self.own_share, 1 - self.own_share], np.random.default_rng(self.seed)
        kept = deal(whole.coordinator, lambda: shares, random) == 0
        return dataclasses.replace(whole, coordinator=whole.coordinator[kept])

    def test_without(self, leavers: Collection[str]) -> Flows:
        """The test rows of those who stay. A dealt split's belong to no device."""
        return self.split.test

    def variant(self, name: str, **changes: Any) -> "Workspace":
        folder = self.folder.with_name(f"{self.folder.name}-{name}")
        return dataclasses.replace(self, folder=folder, **changes)

    @property
    def rows(self) -> dict[str, Flows]:
        return {f"device-{number}": rows for number, rows in enumerate(self.split.devices)}

    @property
    def attackers(self) -> list[str]:
        """The devices by their attack flows, most first: a backdoor is made of those."""
        classes = self.dataset.classes
        benign = [classes.names[index] for index in classes.benign]
        return sorted(self.rows, key=lambda name: -(~np.isin(self.rows[name].labels, benign)).sum())

    def founded(self) -> Path:
        """A fleet without devices."""
        return self.built("founded", lambda folder: self._found(folder).close())

    def joined(self) -> Path:
        """A fleet whose devices hold their rows, before any training."""

        def build(folder: Path) -> None:
            with closing(self._found(folder)) as fleet:
                for name, rows in self.rows.items():
                    fleet.join(name, rows)
                fleet.settle()

        return self.built("joined", build)

    def stage(
        self, name: str, origin: Path, act: Callable[[Simulator], object], seed: int | None = None
    ) -> Path:
        """A kept copy of `origin`, after `act`."""

        def build(folder: Path) -> None:
            with closing(Simulator.copy_of(origin, folder, seed or self.seed)) as fleet:
                act(fleet)

        return self.built(name, build)

    @contextmanager
    def scratch(self, origin: Path, name: str = "scratch") -> Iterator[Path]:
        """A copy of `origin` that is thrown away."""
        folder = self.folder / name
        shutil.rmtree(folder, ignore_errors=True)
        yield shutil.copytree(origin, folder)
        shutil.rmtree(folder)

    def figures(self, name: str, measure: Callable[[], Figures]) -> Figures:
        """None, if the data or this machine does not allow them."""
        path = self.folder / f"{name}.json"
        if not path.exists():
            try:
                measured = {key: float(value) for key, value in measure().items()}
            except RescindError as error:
                say(f"{name} was not measured: {error}", aside=True)
                return {}
            write_atomically(path, msgspec.json.encode(measured))
        return msgspec.json.decode(path.read_bytes(), type=Figures)

    def _found(self, folder: Path) -> Simulator:
        own = dataclasses.replace(self.dataset, flows=self.split.coordinator)
        return Simulator.create(folder, own, self.seed, model=self.model, recipe=self.recipe)

    def _array_split(self) -> Split:
        """Such a file brings its own test rows, so the devices hold 80% of the others."""
        flows, random = self.dataset.flows, np.random.default_rng(self.seed)
        own = deal(flows, lambda: [0.2, 0.8], random) == 0
        test = Arrays.load(self.data, labelled=True, part="test").batches()
        return Split(
            among_devices(flows[~own], self.devices, self.skew, random),
            flows[own],
            Flows.concatenate([batch.flows for batch in test]),
        )

    def built(self, name: str, build: Callable[[Path], None]) -> Path:
        folder, partial = self.folder / name, self.folder / f"{name}.partial"
        if not folder.exists():
            shutil.rmtree(partial, ignore_errors=True)
            build(partial)
            partial.rename(folder)
        return folder


def model_of(folder: Path) -> Model:
    store = Store(folder / "fleet")
    with closing(store.database):
        return store.model
