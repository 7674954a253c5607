"""Bring the service up with all that it needs, and take that down with it."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from coordinator.fleet.migrating_link import MigratingLink
from coordinator.fleet.pki import broker_files
from coordinator.models import family_of
from coordinator.service.loop import Service
from coordinator.status.monitoring import monitoring
from coordinator.store.folder import Store
from coordinator.unlearning.custom import Unlearn
from coordinator.unlearning.registry import configured
from edge_sdk.common.background import Background
from edge_sdk.common.storage.files import exclusive
from protocol.errors import Unavailable
from protocol.transport.mqtt import Unreachable


@dataclass(frozen=True)
class Settings:
    """What may differ from one `serve` to the next."""

    compute: str
    withdrawal_method: str
    arfu_profile: str
    feddam_profile: str
    feddam_aggregation: str
    metrics_port: int | None
    methods: Mapping[str, Unlearn]


class Serving(Background):
    def __init__(self, service: Service, link: MigratingLink, resources: ExitStack) -> None:
        self.troubles = service.troubles
        super().__init__(partial(link.run_alone, service.serve), resources)


def serve(folder: Path, settings: Settings) -> Serving:
    with ExitStack() as stack:
        busy = f"{folder} is being served already; stop that `rescind serve` first"
        stack.enter_context(exclusive(folder, busy))
        store = Store(folder)  # a connection of its own, so that reports never wait for it
        stack.enter_context(closing(store.database))
        store.database.check()
        broker_files.refresh(store)
        broker_files.reload_mosquitto(store)  # a crash may have come between the two
        with _advice_on_own_broker(store):
            link = stack.enter_context(closing(MigratingLink(store)))
        # Only now is torch loaded: the refusals above are quick, and a rival has time to answer.
        family_of(store.network).prepare(settings.compute)
        with _advice_on_own_broker(store):
            link.connect()
        service = Service(
            store,
            link,
            compute=settings.compute,
            methods=configured(
                settings.arfu_profile,
                settings.feddam_profile,
                settings.feddam_aggregation,
                settings.methods,
            ),
            withdrawal_method=settings.withdrawal_method,
        )
        if settings.metrics_port is not None:
            stack.enter_context(monitoring(folder, settings.metrics_port, service.troubles))
        return Serving(service, link, stack.pop_all())


@contextmanager
def _advice_on_own_broker(store: Store) -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        if error.outage.stage != "TCP" or not broker_files.own_node(store.broker_settings):
            raise
        broker = broker_files.coordinators_broker(store.broker_settings)
        configuration = store.folder / broker_files.FOLDER / broker_files.CONFIGURATION
        raise Unavailable(
            f"cannot use the broker at {broker}: {error.outage.detail}; "
            f"start it with `mosquitto -c {shlex.quote(str(configuration))}`"
        ) from error
