"""The command that serves a fleet, and those that check what it runs on."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from coordinator.cli.options import Compute, FleetFolder, Model, Url
from coordinator.cli.reach import reach
from coordinator.extras import require_extra
from coordinator.hosting.host import Host
from coordinator.hosting.listener import Listener
from coordinator.terminal import print_table
from coordinator.unlearning import registry
from coordinator.unlearning.arfu import profiles as arfu
from coordinator.unlearning.feddam import profiles as feddam
from edge_sdk.common.cli import logs
from edge_sdk.common.cli.options import (
    HERE,
    AsJson,
    LogFormat,
    path_option,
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

_HTTP, _METHODS = "The console and the HTTP API", "Unlearning"  # headings in the help


def serve(
    context: typer.Context,
    folder: FleetFolder = HERE,
    compute: Compute = "auto",
    metrics_port: Annotated[
        int | None,
        Option(min=1, max=65535, metavar="PORT", help="Serve /metrics and /health on 127.0.0.1."),
    ] = None,
    log_format: LogFormat = "text",
    http: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Serve both at this address.", rich_help_panel=_HTTP),
    ] = None,
    tls_cert: Annotated[
        Path | None, path_option(help="Its certificate chain, as PEM.", rich_help_panel=_HTTP)
    ] = None,
    tls_key: Annotated[
        Path | None, path_option(help="That certificate's key.", rich_help_panel=_HTTP)
    ] = None,
    behind_proxy: Annotated[
        bool, Option("--behind-proxy", help="A proxy in front adds TLS.", rich_help_panel=_HTTP)
    ] = False,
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
    if http is None and (tls_cert or tls_key or behind_proxy):
        context.fail("--tls-cert, --tls-key and --behind-proxy go with --http")
    listener = None if http is None else Listener.of(http, tls_cert, tls_key, behind_proxy)
    logs.start(log_format)
    coordinator = Host(
        folder,
        compute=compute,
        withdrawal_method=withdrawal_method,
        arfu_profile=arfu_profile,
        feddam_profile=feddam_profile,
        feddam_aggregation=feddam_aggregation,
        metrics_port=metrics_port,
    )
    with suppress(KeyboardInterrupt), coordinator, ExitStack() as stack:
        status, log = coordinator.status(), logging.getLogger("rescind")
        if listener:
            url = stack.enter_context(coordinator.hosting(listener, log_format))
            log.info("The console is at %s; `rescind token add` lets people in", url)
        log.info("Serving fleet %s through %s", status.fleet, status.broker)
        coordinator.wait()


def doctor(folder: FleetFolder = HERE, url: Url = None, as_json: AsJson = False) -> None:
    """Try each link from here to the devices, and name the one that is broken."""
    report_findings(reach(folder, url).doctor(), as_json)


def check_gpu(model: Model = "edge", as_json: AsJson = False) -> None:
    """Check CUDA against the CPU on each kind of work that can use it, and time both."""
    require_extra("coordinator")
    from coordinator.models.neural.network import compute_device
    from coordinator.service.gpu_check import compare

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
