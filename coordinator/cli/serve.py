"""The command that serves a fleet."""

import logging
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from coordinator.api import Coordinator
from coordinator.cli.options import Compute, FleetFolder
from coordinator.server.hosting import Listener, hosting
from coordinator.unlearning import registry
from coordinator.unlearning.arfu import profiles as arfu
from coordinator.unlearning.feddam import profiles as feddam
from edge_sdk.common.cli import logs
from edge_sdk.common.cli.options import HERE, LogFormat, path_option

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
    coordinator = Coordinator(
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
            hosted = hosting(folder, listener, coordinator.troubles, compute, log_format)
            url = stack.enter_context(hosted)
            log.info("The console is at %s; `rescind token add` lets people in", url)
        log.info("Serving fleet %s through %s", status.fleet, status.broker)
        coordinator.wait()
