"""The `rescind` command."""

import sys

from coordinator.extras import require_extra
from edge_sdk.common.cli.program import run
from protocol.errors import RescindError


def main() -> None:
    try:
        require_extra()
    except RescindError as error:
        sys.exit(f"error: {error}")
    from coordinator.cli.commands import rescind

    sys.path.append("")  # for a user's own model, whose module may lie in the working folder
    run(rescind)
