"""The HTML report: one file for people who do not run the fleet. The console shares its parts."""

import jinja2
from markupsafe import Markup

from coordinator.status import concerns, removals, reports, site_reports
from coordinator.status.charts import line_chart
from coordinator.store.folder import Store
from coordinator.store.records import now
from coordinator.wording import abridged, moment
from edge_sdk.common.cli.shell import printable
from protocol.receipts.statement import Steering
from protocol.release import RELEASE

MOST_DEVICES = 200
_LATEST_RUNS = 4


def render(store: Store) -> str:
    with store.database.transaction():  # one moment's state, while the fleet may be served
        devices = reports.devices(store)
        fleet = concerns.status_from(store, devices, site_reports.evaluation(store))
        requests = [reports.request(store, record) for record in store.requests.values()]
        models = map(reports.model, store.releases.values())
        runs = [reports.run(run) for run in store.runs.values() if any(run.curve)]
        classes = reports.classes(store)
    troubled_first = sorted(devices, key=lambda device: device.up_to_date and not device.late)
    return (
        environment()
        .get_template("report.html")
        .render(
            fleet=fleet,
            concerns=concerns.summaries(fleet.concerns),
            devices=troubled_first[:MOST_DEVICES],
            more_devices=len(devices[MOST_DEVICES:]),
            classes=classes,
            runs=runs[-_LATEST_RUNS:],
            requests=requests,
            models={model.version: model for model in models},
            written=now(),
            release=RELEASE,
        )
    )


def environment() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("coordinator.status"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(
        wording=removals,
        line_chart=line_chart,
        strayings=_strayings,
        abridged=abridged,
        most_sites=MOST_DEVICES,
    )
    templates.filters.update(
        prose=_prose, moment=moment, grouped="{:,}".format, tenths="{:.1f}".format
    )
    return templates


def _strayings(steering: Steering) -> list[float]:
    return [each.deviation / max(each.tolerance, 1e-5) for each in steering.rounds]


def _prose(message: object) -> Markup:
    """A message for the shell as a sentence, with its `commands` set as code."""
    text = printable(message)
    pieces = (text if text[-1:] in ".?" else f"{text}.").split("`")
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if place % 2 else piece
        for place, piece in enumerate(pieces)
    )
