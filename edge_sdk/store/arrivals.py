"""On which day rows were stored. A gateway's clock may be wrong then, so the coordinator tells.

The column `added` of a row holds the negated number of its arrival, or, from earlier formats, a
day since 1970.
"""

from edge_sdk.common.storage.database import Database
from protocol.origins import EARLIEST

DAY = 86_400  # seconds
UNDATED = f"added BETWEEN 0 AND {EARLIEST // 10**6 // DAY}"
MIGRATION = (
    "CREATE TABLE arrivals (number INTEGER PRIMARY KEY, day INTEGER)",
    "INSERT INTO arrivals VALUES (1, NULL)",
    f"UPDATE rows SET added = -1 WHERE added AND {UNDATED}",
)
# For a row, with the day as its parameter.
ADDED_BEFORE = (
    f"NOT {UNDATED} AND "
    "CASE WHEN added > 0 THEN added ELSE (SELECT day FROM arrivals WHERE number = -added) END < ?"
)


class Arrivals:
    def __init__(self, database: Database) -> None:
        self._database = database

    def present(self) -> int:
        """For rows that are stored in the transaction in hand."""
        if not self._undated():
            self._database.execute("INSERT INTO arrivals VALUES (NULL, NULL)")
        return -self._undated()

    def date(self, now: float) -> None:
        """All rows since the last call count as stored today, and so never age too soon."""
        if number := self._undated():
            query = "UPDATE arrivals SET day = ? WHERE number = ?"
            self._database.execute(query, int(now // DAY), number)

    def _undated(self) -> int:
        query = "SELECT number, day FROM arrivals ORDER BY number DESC LIMIT 1"
        ((number, day),) = self._database.execute(query)
        return int(number) if day is None else 0
