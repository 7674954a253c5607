"""Who holds which rows in a trial. Every model's fleet holds the same ones in all."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from benchmarks.suites.sites.splits import SiteSplit, is_site_set, site_split
from benchmarks.workspace import Workspace
from coordinator.data.dataset import Dataset
from coordinator.data.splitting import feature_groups
from coordinator.demo.datasets import Split
from coordinator.models import family_of
from protocol.model.encoder import Flows

HOME_ROWS = 2000

Space = TypeVar("Space", bound=Workspace)


@dataclass(frozen=True)
class SiteSpace(Workspace):
    """A device for each site. A model that needs rows at the coordinator gets the home site's."""

    is_first: bool = False  # of the seeds; the dearest arms run in that one alone
    tuning: bool = False
    pieces: int = 0  # if set, the sites are cut into so many devices
    most_rows: int | None = None  # of each

    @cached_property
    def sites(self) -> SiteSplit:
        return site_split(self.data, self.seed, tuning=self.tuning)

    @property
    def dataset(self) -> Dataset:
        return self.sites.dataset

    @property
    def rows(self) -> dict[str, Flows]:
        return self._dealt[0]

    @property
    def test_rows(self) -> dict[str, Flows]:
        return {_device_name(site): rows for site, rows in self.sites.test.items()}

    def test_without(self, leavers: Collection[str]) -> Flows:
        return Flows.concatenate([r for name, r in self.test_rows.items() if name not in leavers])

    @cached_property
    def split(self) -> Split:
        test = Flows.concatenate(list(self.sites.test.values()))
        return Split(list(self.rows.values()), self._dealt[1], test)

    @cached_property
    def _dealt(self) -> tuple[dict[str, Flows], Flows]:
        training, random = dict(self.sites.training), np.random.default_rng(self.seed)
        home, moved = training[self.sites.home], np.zeros(len(self.dataset.flows), bool)
        if family_of(self.model).needs_own_rows:
            order = _shuffled_vectors(home, random)
            moved = order < np.sort(order)[min(HOME_ROWS, len(home) - 1)]
        training[self.sites.home] = home[~moved]
        devices = _cut(training, self.pieces, random) if self.pieces else training
        return {_device_name(n): rows[: self.most_rows] for n, rows in devices.items()}, home[moved]


class DealtSpace(Workspace):
    """The usual split. Where the model needs no rows at the coordinator, a device has those."""

    @cached_property
    def split(self) -> Split:
        usual = super().split
        if family_of(self.model).needs_own_rows:
            return usual
        return Split([*usual.devices, usual.coordinator], usual.coordinator[:0], usual.test)


def with_model(space: Space, model: str, **changes: Any) -> Space:
    """In a folder inside the trial's own."""
    name = "-".join([model, *(f"{key}-{value}" for key, value in changes.items())])
    (folder := space.folder / name).mkdir(parents=True, exist_ok=True)
    recipe = family_of(model).recipe(model)
    return dataclasses.replace(space, folder=folder, model=model, recipe=recipe, **changes)


def for_edge(space: Workspace) -> Workspace:
    """By site if the file names them, and otherwise dealt."""
    if not is_site_set(space.data):
        return space
    return with_model(SiteSpace(space.data, space.seed, space.folder), "edge")


def _cut(sites: dict[str, Flows], pieces: int, random: np.random.Generator) -> dict[str, Flows]:
    """Into devices of about one size, each with rows of a single site."""
    shares = dict.fromkeys(sites, 1)
    for _ in range(pieces - len(sites)):
        shares[max(sites, key=lambda site: len(sites[site]) / shares[site])] += 1
    owners = {site: _shuffled_vectors(sites[site], random) % shares[site] for site in sites}
    return {
        f"{site}-{piece}": rows[owners[site] == piece]
        for site, rows in sites.items()
        for piece in range(shares[site])
    }


def _shuffled_vectors(flows: Flows, random: np.random.Generator) -> np.ndarray:
    """A place in a random order for each row, which equal feature vectors share."""
    groups = feature_groups(flows)
    return random.permutation(groups.max() + 1)[groups]


def _device_name(site: str) -> str:
    return site.lower().replace(".", "-")
