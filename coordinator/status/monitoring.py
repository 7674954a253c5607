"""`/metrics` for Prometheus and `/health`, and a server for just these two on loopback."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import date, datetime, time, timedelta, timezone
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import get_args

import msgspec
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from coordinator.status import concerns, reports
from coordinator.status.site_reports import SiteReport
from coordinator.store.folder import Store
from coordinator.store.records import TOO_FREQUENT, now
from protocol.errors import Reason, Unavailable

Troubles = Callable[[], list[str]]

METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_DEVICE_STATES = ("late", "hindered", "unconfirmed", "cloned", "at_old_broker", "with_old_key")


class _Fleet(Collector):
    def __init__(self, store: Store, troubles: Troubles) -> None:
        self._store, self._troubles = store, troubles

    def collect(self) -> Iterator[Metric]:
        store, fleet = self._store, concerns.status(self._store)
        oldest = min(fleet.waiting_since.values(), default=now())
        gauges = {
            "healthy": ("Whether /health passes", not self._troubles()),
            "held_models": ("Awaiting `promote` or `discard`", fleet.held is not None),
            "model_released_timestamp_seconds": ("When", fleet.model.released.timestamp()),
            "oldest_request_age_seconds": ("Open or unmet", (now() - oldest).total_seconds()),
        }
        gauges["requests_due_soon"] = "Within a week, or overdue", len(fleet.due_soon)
        if (model := fleet.model).is_validated:
            about = "On the coordinator's validation rows, in percent"
            gauges["model_macro_f1"] = about, model.macro_f1
            gauges["model_false_alarms"] = about, model.false_alarms
        if model.validation_rows is not None:
            gauges["validation_rows"] = "Distinct ones; 0 if none can judge", model.validation_rows
        if expires := store.credentials.expires:
            gauges["certificate_expiry_timestamp_seconds"] = "The broker's", expires.timestamp()
        for name, (about, value) in gauges.items():
            yield GaugeMetricFamily(f"rescind_{name}", about, value)
        kinds = dict.fromkeys(concerns.KINDS, 0) | Counter(each.kind for each in fleet.concerns)
        devices = {"active": fleet.devices, "online": fleet.online}
        facts = Counter(each.kind for each in fleet.concerns + fleet.acknowledged)
        devices |= {state: facts[state] for state in _DEVICE_STATES}
        requests = Counter({state: facts[state] for state in ("open", "unmet", "incomplete")})
        requests["met"] = len(store.requests) - requests.total()
        # From the start, or a rate could not see a reason's first event.
        dropped = dict.fromkeys(get_args(Reason), 0) | {TOO_FREQUENT: 0} | fleet.dropped_messages
        yield _by(GaugeMetricFamily, "concerns", "kind", kinds)
        yield _by(GaugeMetricFamily, "devices", "state", devices)
        yield _by(GaugeMetricFamily, "requests", "state", requests)
        yield _by(CounterMetricFamily, "dropped_messages", "reason", dropped)
        yield _due(fleet.due)
        yield _alerts(reports.alerts(store))
        yield from _of_sites(fleet.evaluation.sites if fleet.evaluation else [])


def _due(days: Mapping[int, date]) -> Metric:
    about = "The end of that day, in UTC"
    family = GaugeMetricFamily("rescind_request_due_timestamp_seconds", about, labels=["request"])
    for number, day in days.items():
        family.add_metric([str(number)], datetime.combine(day, time.max, timezone.utc).timestamp())
    return family


def _alerts(counts: list[reports.AlertReport]) -> Metric:
    about = "Of the devices that share their counts"
    family = GaugeMetricFamily("rescind_site_alerts", about, labels=["site", "class", "hour"])
    hour, sums = now().replace(minute=0, second=0), Counter[tuple[str, ...]]()
    hours = {hour: "this", hour - timedelta(hours=1): "last"}
    for count in counts:
        for moment, name in hours.items():
            sums[count.site, count.label, name] += count.alerts if count.hour == moment else 0
    for labels, alerts in sums.items():
        family.add_metric(labels, alerts)
    return family


def _of_sites(sites: list[SiteReport]) -> Iterator[Metric]:
    about = "On the site's held-back rows, in percent"
    rows = GaugeMetricFamily(
        "rescind_site_rows", "Distinct and held back", labels=["site", "class"]
    )
    recall = GaugeMetricFamily("rescind_site_recall", about, labels=["site", "model", "class"])
    detected, alarms = (
        GaugeMetricFamily(f"rescind_site_{name}", about, labels=["site", "model"])
        for name in ("detected", "false_alarms")
    )
    for site in sites:
        for name, count in site.class_rows.items():
            rows.add_metric([site.name, name], count)
        for model, figures in (("in_service", site.in_service), ("held", site.candidate)):
            if figures is None:
                continue
            for family, value in ((detected, figures.detected), (alarms, figures.false_alarms)):
                if value is not None:
                    family.add_metric([site.name, model], value)
            for name, value in figures.recalls.items():
                recall.add_metric([site.name, model, name], value)
    judging = GaugeMetricFamily("rescind_sites_judged", "0 if none could judge", len(sites))
    yield from (judging, rows, detected, alarms, recall)


def _by(
    kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
    name: str,
    label: str,
    values: Mapping[str, int],
) -> Metric:
    family = kind(f"rescind_{name}", f"By {label}", labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def metrics(store: Store, troubles: Troubles, service_pid: int) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Fleet(store, troubles))
    ProcessCollector(pid=lambda: service_pid, registry=registry)
    return generate_latest(registry)


def health(troubles: list[str], *, with_reasons: bool = True) -> tuple[HTTPStatus, bytes]:
    status = HTTPStatus.SERVICE_UNAVAILABLE if troubles else HTTPStatus.OK
    reasons = {"troubles": troubles} if with_reasons else {}
    return status, msgspec.json.encode({"healthy": not troubles, **reasons})


@contextmanager
def monitoring(folder: Path, port: int, troubles: Troubles) -> Iterator[None]:
    store = Store(folder)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/metrics":
                    self._answer(HTTPStatus.OK, METRICS_TYPE, metrics(store, troubles, os.getpid()))
                case "/health":
                    status, body = health(troubles())
                    self._answer(status, "application/json", body)
                case _:
                    self._answer(HTTPStatus.NOT_FOUND, "text/plain", b"try /metrics or /health\n")

        def _answer(self, status: HTTPStatus, kind: str, body: bytes) -> None:
            self.send_response(status)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """A line for every scrape would drown the log."""

    with closing(store.database):
        try:
            server = ThreadingHTTPServer(("127.0.0.1", port), Handler)
        except OSError as error:
            raise Unavailable(
                f"cannot serve metrics on port {port}: {error.strerror}; choose another"
            ) from error
        with server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield
            finally:
                server.shutdown()
