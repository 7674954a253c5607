"""The commands of `rescind`, each a thin layer over `Coordinator`."""

import click

from coordinator.cli import gpu, inspection, keeping, operation, setup, teaching
from coordinator.cli.options import FOLDER_VARIABLE
from edge_sdk.common.cli.shell import verbose_option
from edge_sdk.common.cli.verify import verify_command

_COMMANDS = [
    setup.demo,
    setup.init,
    setup.enroll,
    setup.revoke,
    setup.acl,
    operation.serve,
    operation.train,
    operation.forget,
    operation.retry,
    operation.rollback,
    teaching.data,
    teaching.classes,
    teaching.false_alarms,
    keeping.report,
    keeping.export,
    keeping.backup,
    keeping.restore,
    inspection.doctor,
    inspection.status,
    inspection.devices,
    inspection.requests,
    inspection.models,
    gpu.check_gpu,
    verify_command(FOLDER_VARIABLE),
]


@click.group(commands=_COMMANDS)
@click.version_option(package_name="rescind")
@verbose_option
def rescind() -> None:
    """Train an intrusion detector across a fleet, and take data back out of it."""
