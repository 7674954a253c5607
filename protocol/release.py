"""Which release of Rescind this is."""

import re

RELEASE = "0.3.0"  # the build reads it here


def is_newer(release: str, than: str) -> bool:
    ours, theirs = (
        [int(part) for part in re.findall(r"\d+", text)[:3]] for text in (release, than)
    )
    return ours > theirs
