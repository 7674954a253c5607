"""Every call of the API. The routes, their description and the client all come from this table.

To offer another method of `Coordinator`, add a row here, and its arguments to `bodies.py`.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_origin

from coordinator.access.changes import Change
from coordinator.access.tokens import Role
from coordinator.api import Coordinator
from coordinator.http import bodies
from coordinator.http.bodies import AddedRows, Body, Page, Paging
from coordinator.incidents.blame import BlameReport
from coordinator.incidents.trials import TrialReport
from coordinator.reports import (
    AlertReport,
    ClassReport,
    DeviceReport,
    FleetReport,
    KeyReport,
    ModelReport,
    MoveReport,
    RequestReport,
    RunReport,
    ScheduleReport,
)
from coordinator.site_reports import EvaluationReport
from edge_sdk.common.findings import Finding

PREFIX = "/api/v1"


@dataclass(frozen=True)
class File:
    """An answer that is not JSON of ours."""

    media_type: str
    name: str  # to save it under, with the body's fields in braces


@dataclass(frozen=True)
class Operation:
    name: str  # a method of `Coordinator`, or else of `Desk`
    route: str
    about: str
    returns: Any  # a type, or a `File`
    body: type[Body] = Body
    logs: str | None = None  # if it changes the fleet: the arguments that the change log may keep
    via: str = ""  # the method of `Desk` that stands in for one whose arguments cannot travel
    redoes: bool = False  # when it is repeated, since its answer is a secret that is not kept

    @property
    def method(self) -> str:
        return self.route.split()[0]

    @property
    def path(self) -> str:
        return PREFIX + self.route.split()[1]

    @property
    def role(self) -> Role:
        return "viewer" if self.method == "GET" else "operator"

    @property
    def is_paged(self) -> bool:
        return get_origin(self.returns) is Page

    @property
    def queues_work(self) -> bool:
        method = getattr(Coordinator, self.name, None)
        return method is not None and "wait" in inspect.signature(method).parameters

    def is_change(self, arguments: Mapping[str, object]) -> bool:
        return self.logs is not None and not arguments.get("dry_run")

    def details(self, arguments: Mapping[str, object]) -> dict[str, object]:
        kept = {name: arguments.get(name) for name in (self.logs or "").split()}
        return {name: value for name, value in kept.items() if value and value != "auto"}

    def arguments_of(self, *args: object, **kwargs: object) -> dict[str, Any]:
        """By name, from a call of `Coordinator`'s method."""
        signature = inspect.signature(getattr(Coordinator, self.name))
        _, *given = signature.bind(None, *args, **kwargs).arguments.items()
        return dict(given)


# fmt: off
_TABLE = [
    Operation("status", "GET /status", "The fleet at a glance", FleetReport),
    Operation("report", "GET /report", "One page on the fleet, its model and every removal",
              File("text/html", "report.html"), via="report_page"),
    Operation("changes", "GET /changes", "Who changed what, the newest first",
              Page[Change], Paging),
    Operation("doctor", "POST /doctor", "Try each link from the server to the devices",
              list[Finding]),
    Operation("alerts", "GET /alerts", "The last two days' alerts by site, hour and class",
              Page[AlertReport], Paging, via="some_alerts"),

    Operation("move_broker", "POST /broker/move", "Move the fleet to another broker",
              MoveReport, bodies.MoveBroker, logs=""),
    Operation("finish_move", "POST /broker/finish", "Give up on the devices that have not moved",
              MoveReport, logs=""),
    Operation("cancel_move", "POST /broker/cancel", "Go back to the old broker",
              MoveReport, logs=""),
    Operation("rotate_key", "POST /key/rotate", "Hand over to a new signing key",
              KeyReport, logs=""),

    Operation("devices", "GET /devices", "List the devices",
              Page[DeviceReport], Paging, via="some_devices"),
    Operation("acl", "GET /devices/acl", "The broker's rules, in Mosquitto's syntax", str),
    Operation("enroll", "POST /devices/enroll", "Make a ticket for each name",
              dict[str, bytes], bodies.Enroll, logs="names replace", via="tickets", redoes=True),
    Operation("revoke", "POST /devices/revoke", "Shut devices out, at once",
              None, bodies.Devices, logs="names"),
    Operation("pause", "POST /devices/pause", "Keep devices out of training and of the gate",
              ModelReport, bodies.Devices, logs="names"),
    Operation("resume", "POST /devices/resume", "End a pause",
              ModelReport, bodies.Devices, logs="names"),

    Operation("run", "GET /runs/{run}", "Follow a training run", RunReport, bodies.OfRun),
    Operation("train", "POST /runs/train", "Queue a training run",
              RunReport, bodies.Train, logs="rounds from_scratch hold"),
    Operation("switch", "POST /runs/switch", "Queue a run that trains another kind of model",
              RunReport, bodies.Switch, logs="model rounds hold"),
    Operation("schedule", "POST /runs/schedule", "Train that often if there are new rows, or never",
              ScheduleReport | None, bodies.Schedule, logs="every"),

    Operation("models", "GET /models", "List the released models",
              Page[ModelReport], Paging, via="some_models"),
    Operation("evaluate", "POST /models/evaluate", "Have each site judge the models now",
              EvaluationReport),
    Operation("promote", "POST /models/promote", "Put the held model in service",
              ModelReport, logs=""),
    Operation("discard", "POST /models/discard", "Delete the held model", RunReport, logs=""),
    Operation("rollback", "POST /models/rollback", "Undo the last training run",
              ModelReport, logs=""),
    Operation("limit_false_alarms", "POST /models/false-alarms", "Set the budget, or none",
              ModelReport, bodies.FalseAlarms, logs="percent from_sites"),

    Operation("classes", "GET /classes", "List the classes",
              Page[ClassReport], Paging, via="some_classes"),
    Operation("add_class", "POST /classes/add", "Make room in the model for a new class",
              ModelReport, bodies.AddClass, logs="name benign"),
    Operation("add_rows", "POST /rows/add", "Store more rows of the coordinator's own",
              AddedRows, bodies.AddRows, logs="label again", via="take_rows"),

    Operation("blame", "POST /incidents/blame", "Rank the devices by their share of a mistake",
              BlameReport, bodies.Blame),
    Operation("trial", "POST /incidents/trial", "Try a removal, and deploy nothing",
              TrialReport, bodies.Trial),

    Operation("requests", "GET /requests", "List the deletion requests",
              Page[RequestReport], Paging, via="some_requests"),
    Operation("request", "GET /requests/{request}", "Follow a deletion request",
              RequestReport, bodies.OfRequest),
    Operation("receipt", "GET /requests/{request}/receipt", "Its signed receipt",
              File("application/json", "request-{request}.json"), bodies.OfRequest),
    Operation("certificate", "GET /requests/{request}/certificate", "Its receipt, in plain words",
              File("text/html", "certificate-{request}.html"), bodies.OfRequest),
    Operation("export", "GET /requests/{request}/bundle", "Its bundle, with the model if asked",
              File("application/zip", "request-{request}.zip"), bodies.Export, via="bundle"),
    Operation("forget", "POST /requests/forget", "Remove devices, or a class",
              RequestReport, bodies.Forget, logs="devices label method compromised strict"),
    Operation("erase", "POST /requests/erase", "Erase the flows of some addresses, or of a period",
              RequestReport, bodies.Erase, logs="since until devices keep_out method strict"),
    Operation("remove_rows", "POST /requests/remove-rows", "Remove rows of the coordinator's own",
              RequestReport, bodies.RemoveRows, logs=""),
    Operation("retry", "POST /requests/retry", "Try a failed request again, or make one exact",
              RequestReport, bodies.Retry, logs="method"),
    Operation("close_request", "POST /requests/close", "Give up on the sites that it awaits",
              RequestReport, bodies.Close, logs="devices"),
]
# fmt: on
OPERATIONS = {operation.name: operation for operation in _TABLE}
