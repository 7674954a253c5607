"""Which rows each tally counted, so that a recount for a removal can leave out all that came later.

Tallies are numbered. A row has the number of the first that could count it as it now is. When it
gains copies, is given another class or rolls out, its earlier form is kept for the tallies before
that. A deletion reaches every form of a row, so no recount holds more of it than the device does.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from edge_sdk.common.storage.database import Database

MIGRATION = (
    "ALTER TABLE rows ADD COLUMN since INTEGER DEFAULT 0",
    "CREATE TABLE tallies (last INTEGER)",
    "INSERT INTO tallies VALUES (0)",
    """CREATE TABLE earlier_rows (
        digest BLOB, label INTEGER, since INTEGER, until INTEGER, copies INTEGER,
        PRIMARY KEY (digest, label, since)
    ) WITHOUT ROWID""",
    """CREATE TRIGGER rows_grow AFTER UPDATE OF copies ON rows
    WHEN new.copies > old.copies AND old.since <= (SELECT last FROM tallies) AND NOT old.held_out
    BEGIN
        INSERT INTO earlier_rows
        SELECT old.digest, old.label, old.since, last + 1, old.copies FROM tallies;
        UPDATE rows SET since = (SELECT last + 1 FROM tallies)
        WHERE digest = old.digest AND label = old.label;
    END""",
    # A row that `label` has corrected stands for its features under any earlier class.
    """CREATE TRIGGER earlier_rows_follow AFTER DELETE ON rows BEGIN
        DELETE FROM earlier_rows WHERE digest = old.digest AND (label = old.label OR old.corrected);
    END""",
)
# Like the table `rows`, for the forms that rows had at earlier tallies.
EARLIER_ROWS = """(
    SELECT was.digest, was.label, was.since, until, was.copies, numbers, words, withdrawal
    FROM earlier_rows AS was JOIN rows
    ON rows.digest = was.digest AND (rows.label = was.label OR corrected)
)"""


class Tallies:
    def __init__(self, database: Database) -> None:
        self._database = database

    @property
    def next(self) -> int:
        return int(self._database.execute("SELECT last + 1 FROM tallies")[0][0])

    def begin(self) -> int:
        """The number of a tally of all rows, which is made within the same transaction."""
        self._database.execute("UPDATE tallies SET last = last + 1")
        return self.next - 1

    @contextmanager
    def replacing(self, digest: bytes) -> Iterator[None]:
        """The block deletes these features' rows and stores another, and their forms stay."""
        forms = self._database.execute(
            "SELECT * FROM earlier_rows WHERE digest = ?1 UNION ALL "
            "SELECT digest, label, since, ?2, copies FROM rows "
            "WHERE digest = ?1 AND since < ?2 AND NOT held_out",
            *(digest, self.next),
        )
        yield
        self._database.execute_many("INSERT INTO earlier_rows VALUES (?, ?, ?, ?, ?)", forms)

    def take(self, digest: bytes, label: int | None, copies: int, since: int, left: int) -> None:
        """Deleted copies leave the forms that had them, under one `label` or under any."""
        execute, forms = self._database.execute, "digest = ?1 AND label = ifnull(?2, label)"
        execute(
            f"UPDATE earlier_rows SET copies = min(copies - ?3 * (until > ?4), ?5) WHERE {forms}",
            *(digest, label, copies, since, left),
        )
        execute(f"DELETE FROM earlier_rows WHERE {forms} AND copies <= 0", digest, label)
