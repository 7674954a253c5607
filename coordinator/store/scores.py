"""How models did on each site's held-back rows. A site's scores go when its data does."""

from collections.abc import Mapping
from datetime import datetime

import msgspec
from msgspec import Struct

from coordinator.store.records import now
from edge_sdk.common.storage.database import Database
from protocol.model.manifest import Version
from protocol.wire.steps import Cell

SCHEMA = "CREATE TABLE scores (occasion TEXT, site TEXT, record BLOB, PRIMARY KEY (occasion, site))"
# Besides each release, beside the model before it:
HELD = "held"  # the held model, beside the one in service
LATEST = "latest"  # the model in service, when the operator last asked

Occasion = Version | str
SiteCells = Mapping[str, list[Cell]]  # by device name


class SiteScore(Struct, frozen=True):
    judged: datetime
    cells: list[Cell]
    corrected: list[Cell] = []  # the model in service, without and with the site's correction


class ScoreBook:
    def __init__(self, database: Database) -> None:
        self._database = database

    def __getitem__(self, occasion: Occasion) -> dict[str, SiteScore]:
        if self._database.format < 2:  # read-only, and so not migrated
            return {}
        query = "SELECT site, record FROM scores WHERE occasion = ? ORDER BY site"
        found = self._database.execute(query, str(occasion))
        return {site: msgspec.msgpack.decode(record, type=SiteScore) for site, record in found}

    def __setitem__(self, occasion: Occasion, sites: SiteCells) -> None:
        with self._database.transaction():
            del self[occasion]
            self.keep(occasion, sites, {})

    def keep(self, occasion: Occasion, sites: SiteCells, corrected: SiteCells) -> None:
        """Beside the scores of other sites, which so outlast an absence."""
        moment, encode = now(), msgspec.msgpack.encode
        records = (
            (str(occasion), site, encode(SiteScore(moment, cells, corrected.get(site, []))))
            for site, cells in sites.items()
        )
        self._database.execute_many("INSERT OR REPLACE INTO scores VALUES (?, ?, ?)", records)

    def of_site(self, site: str) -> list[SiteScore]:
        """Of the models that were released."""
        query = "SELECT record FROM scores WHERE site = ? AND occasion NOT IN (?, ?)"
        found = self._database.execute(query, site, HELD, LATEST)
        return [msgspec.msgpack.decode(record, type=SiteScore) for (record,) in found]

    def __delitem__(self, occasion: Occasion) -> None:
        self._database.execute("DELETE FROM scores WHERE occasion = ?", str(occasion))

    def forget_site(self, site: str) -> None:
        self._database.execute("DELETE FROM scores WHERE site = ?", site)

    def forget_all(self) -> None:
        self._database.execute("DELETE FROM scores")
