"""Turn files, logs and mappings into flows.

`sources.read` is the way in. `formats` tells what a file is, and hands it to `tables/` or to
`sensors/`; `flows` then fits the result to the fleet's columns. NumPy files are in `arrays`, a
program's own rows in `mappings`, and logs that are still growing in `following/`.
"""
