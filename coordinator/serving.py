"""Bring the service up with all that it needs, and take that down with it."""

import shlex
from contextlib import ExitStack, closing
from pathlib import Path

from coordinator.comms.embedded import embedded_broker
from coordinator.monitoring import monitoring
from coordinator.security import broker_files
from coordinator.settings import Settings
from coordinator.state.store import Store
from edge_sdk.background import Background
from edge_sdk.files import exclusive
from protocol.errors import RescindError
from protocol.mqtt import MqttLink, Unreachable
from protocol.topics import COORDINATOR


def serve(folder: Path, settings: Settings) -> Background:
    with ExitStack() as stack:
        busy = f"{folder} is being served already; stop that `rescind serve` first"
        stack.enter_context(exclusive(folder, busy))
        store = Store(folder)  # a connection of its own, so that reports never wait for it
        stack.enter_context(closing(store.database))
        store.database.check()
        broker_files.refresh(store)
        broker_files.reload_mosquitto(store)  # a crash may have come between the two
        if store.config.embedded_broker:
            stack.enter_context(embedded_broker(store.config.fleet.broker))
        link = stack.enter_context(closing(_connect(store)))
        # Only now is torch loaded, so that the refusals above are quick.
        from coordinator.methods import methods_with
        from coordinator.methods.custom import custom
        from coordinator.service import Service

        service = Service(
            store,
            link,
            compute=settings.compute,
            methods=methods_with(
                settings.arfu_profile, settings.feddam_profile, settings.feddam_aggregation
            )
            | {name: custom(name, unlearn) for name, unlearn in settings.methods.items()},
            withdrawal_method=settings.withdrawal_method,
        )
        if settings.metrics_port is not None:
            stack.enter_context(monitoring(folder, settings.metrics_port, service.troubles))
        return Background(service.serve, stack.pop_all())


def _connect(store: Store) -> MqttLink:
    fleet, broker = store.config.fleet, broker_files.coordinators_broker(store)
    inbox = fleet.topics.inbox(COORDINATOR)
    try:
        return MqttLink(
            broker, f"{fleet.id}-{COORDINATOR}", inbox, lambda: store.credentials.access
        )
    except Unreachable as error:
        if error.outage.stage != "TCP" or not broker_files.own_node(store):
            raise
        configuration = store.folder / broker_files.FOLDER / broker_files.CONFIGURATION
        raise RescindError(
            f"cannot use the broker at {broker}: {error.outage.detail}; "
            f"start it with `mosquitto -c {shlex.quote(str(configuration))}`"
        ) from error
