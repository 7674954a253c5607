"""Commands that only look at a fleet."""

from coordinator.extras import require_extra
from coordinator.operations.command import Command, Context, Listing, Page, Spec
from coordinator.status import concerns, reports
from coordinator.status.reports import (
    AlertReport,
    ClassReport,
    DeviceReport,
    FleetReport,
    ModelReport,
)
from coordinator.store.changes import Change


class Status(Command[FleetReport], frozen=True):
    """The fleet at a glance, with all that needs attention."""

    spec = Spec("status", "GET /status", "viewer", for_groups=True)

    def run(self, context: Context) -> FleetReport:
        return concerns.status(context.store)


class Report(Command[bytes], frozen=True):
    """One page on the fleet, its model and every removal."""

    spec = Spec("report", "GET /report", "viewer", download=("text/html", "report.html"))

    def run(self, context: Context) -> bytes:
        require_extra()
        from coordinator.status.html import render

        return render(context.store).encode()


class ListDevices(Listing[DeviceReport], frozen=True):
    """List the devices."""

    spec = Spec("devices", "GET /devices", "viewer", for_groups=True)

    def run(self, context: Context) -> Page[DeviceReport]:
        return self.page_of(reports.devices(context.store))


class ListModels(Listing[ModelReport], frozen=True):
    """List the released models."""

    spec = Spec("models", "GET /models", "viewer")

    def run(self, context: Context) -> Page[ModelReport]:
        return self.page_of(list(map(reports.model, context.store.releases.values())))


class ListClasses(Listing[ClassReport], frozen=True):
    """List the classes."""

    spec = Spec("classes", "GET /classes", "viewer")

    def run(self, context: Context) -> Page[ClassReport]:
        return self.page_of(reports.classes(context.store))


class ListAlerts(Listing[AlertReport], frozen=True):
    """The last two days' alerts by site, hour and class."""

    spec = Spec("alerts", "GET /alerts", "viewer", for_groups=True)

    def run(self, context: Context) -> Page[AlertReport]:
        return self.page_of(reports.alerts(context.store))


class ListChanges(Listing[Change], frozen=True):
    """Who changed what, the newest first."""

    spec = Spec("changes", "GET /changes", "viewer")

    def run(self, context: Context) -> Page[Change]:
        changes = context.store.changes
        return Page(changes.latest(self.offset, self.limit), len(changes))
