"""What is deleted leaves no byte behind."""

import random
from contextlib import closing

from edge_sdk.common.storage.database import Database

SCHEMA = "CREATE TABLE rows (digest BLOB PRIMARY KEY, label, numbers, words) WITHOUT ROWID"


def test_rows_that_were_moved_between_pages_leave_no_copy(tmp_path):
    for seed in range(60):
        draw, path = random.Random(seed), tmp_path / f"{seed}.db"
        with closing(Database(path, 1, SCHEMA)) as database:
            database.execute("PRAGMA synchronous = OFF")
            for label, size in enumerate((750, 100)):
                rows = [
                    (draw.randbytes(16), label, draw.randbytes(48), "x" * draw.randrange(3, 6))
                    for _ in range(size)
                ]
                database.execute_many("INSERT INTO rows VALUES (?, ?, ?, ?)", sorted(rows))
            database.execute("DELETE FROM rows WHERE label = 1")

            database.scrub()

            stored = b"".join(file.read_bytes() for file in tmp_path.glob(f"{seed}.db*"))
            assert not any(numbers in stored for _, _, numbers, _ in rows)
