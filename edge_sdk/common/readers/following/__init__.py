"""Follow a log while it is written, renamed, copied, truncated and archived.

A log lives in a series of files, its *generations*. Names say little about them, since rotation
moves names around. So a file is known by its inode, and by digests of the first and the last
bytes that were read from it. A `Cursor` holds those, and can find its place again in a copy or in
a gzip archive.

Each poll goes through three steps:

1. `generations` lists the files that may belong to the log, and keeps them open.
2. `tail` gives each file its cursor. A cursor whose file has gone is kept for a while, in case it
   turns up as an archive. Then `tail` reads the oldest whole lines that are new, as a `Piece`.
3. `pieces` turns those lines into flows. It carries the heading over from earlier pieces, and
   joins a line that a rotation has cut in two.

The caller saves the cursors after it has taken the flows, so a crash repeats flows and loses none.
"""
