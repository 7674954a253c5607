"""The hourly alert counts that devices have chosen to share. A site's go when its data does."""

import msgspec

from edge_sdk.common.storage.database import Database, Records
from protocol.wire.messages import AlertCount

SCHEMA = "CREATE TABLE alerts (key PRIMARY KEY, record BLOB)"


class AlertBook(Records[list[AlertCount]]):
    """By device name, exactly what it last sent."""

    def __init__(self, database: Database) -> None:
        super().__init__(database, "alerts", list[AlertCount])

    def by_site(self) -> dict[str, list[AlertCount]]:
        if self._database.format < 3:  # read-only, and so not migrated
            return {}
        found = self._database.execute("SELECT key, record FROM alerts ORDER BY key")
        return {site: msgspec.msgpack.decode(kept, type=list[AlertCount]) for site, kept in found}

    def hear(self, site: str, counts: list[AlertCount]) -> None:
        if counts:
            self[site] = counts
        else:
            del self[site]

    def forget_class(self, name: str) -> None:
        for site, counts in self.by_site().items():
            self.hear(site, [count for count in counts if count.label != name])
