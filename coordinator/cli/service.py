"""The command that serves a fleet, and those that check what it runs on."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from coordinator.api import Coordinator
from coordinator.cli.options import Compute, FleetFolder, Model
from coordinator.extras import require_extra
from coordinator.terminal import print_table
from coordinator.unlearning import registry
from coordinator.unlearning.arfu import profiles as arfu
from coordinator.unlearning.feddam import profiles as feddam
from edge_sdk.common.cli import logs
from edge_sdk.common.cli.options import (
    HERE,
    AsJson,
    LogFormat,
)
from edge_sdk.common.cli.shell import report_findings, say_json
from protocol.errors import Unmet

# typer reads choices from a Literal, and mypy cannot follow one that is computed.
if TYPE_CHECKING:
    WithdrawalMethod = str
    ArfuProfile = str
    FeddamProfile = str
    Aggregation = str
else:
    WithdrawalMethod = Literal[tuple(registry.withdrawal_choices())]
    ArfuProfile = Literal[tuple(arfu.PROFILES)]
    FeddamProfile = Literal[tuple(feddam.PROFILES)]
    Aggregation = Literal[tuple(feddam.AGGREGATIONS)]

_METHODS = "Unlearning"  # a heading in the help


def serve(
    folder: FleetFolder = HERE,
    compute: Compute = "auto",
    metrics_port: Annotated[
        int | None,
        Option(min=1, max=65535, metavar="PORT", help="Serve /metrics and /health on 127.0.0.1."),
    ] = None,
    log_format: LogFormat = "text",
    withdrawal_method: Annotated[
        WithdrawalMethod,
        Option(help="The method to try first when a device withdraws.", rich_help_panel=_METHODS),
    ] = "auto",
    arfu_profile: Annotated[
        ArfuProfile,
        Option(
            help="The settings of arfu. As published, it fails on most real flows.",
            rich_help_panel=_METHODS,
        ),
    ] = "calibrated",
    feddam_profile: Annotated[
        FeddamProfile,
        Option(
            help="The settings of feddam. As published, it may call a forgotten attack benign.",
            rich_help_panel=_METHODS,
        ),
    ] = "calibrated",
    feddam_aggregation: Annotated[
        Aggregation, Option(help="How feddam merges its updates.", rich_help_panel=_METHODS)
    ] = "fedavg",
) -> None:
    """Answer devices and do the queued work, until stopped."""
    logs.start(log_format)
    coordinator = Coordinator(
        folder,
        compute=compute,
        withdrawal_method=withdrawal_method,
        arfu_profile=arfu_profile,
        feddam_profile=feddam_profile,
        feddam_aggregation=feddam_aggregation,
        metrics_port=metrics_port,
    )
    with suppress(KeyboardInterrupt), coordinator:
        status = coordinator.status()
        logging.getLogger("rescind").info(
            "Serving fleet %s through %s", status.fleet, status.broker
        )
        coordinator.wait()


def doctor(folder: FleetFolder = HERE, as_json: AsJson = False) -> None:
    """Try each link from here to the devices, and name the one that is broken."""
    report_findings(Coordinator(folder).doctor(), as_json)


def check_gpu(model: Model = "edge", as_json: AsJson = False) -> None:
    """Check CUDA against the CPU on each batched stage of arfu, and time both."""
    require_extra("coordinator")
    from coordinator.models.neural.network import compute_device
    from coordinator.unlearning.arfu.gpu_check import compare

    stages = compare(model, compute_device("cuda"))
    if as_json:
        say_json(stages)
    else:
        print_table(
            ("Stage", "CPU, s", "CUDA, s", "Relative error"),
            (
                (s.stage, f"{s.cpu_seconds:.3f}", f"{s.device_seconds:.3f}", f"{s.error:.1e}")
                for s in stages
            ),
        )
    if wrong := [stage.stage for stage in stages if not stage.agrees]:
        raise Unmet(f"CUDA and the CPU disagree on {', '.join(wrong)}; use --compute cpu")
