"""The `rescind-edge` command."""

from edge_sdk.cli.commands import rescind_edge
from edge_sdk.common.cli.shell import run


def main() -> None:
    run(rescind_edge)
