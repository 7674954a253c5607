"""From flows that the model got wrong, by blame and a trial, to a removal.

The flows travel from step to step in the page, since the server keeps none.
"""

from base64 import b64decode, b64encode
from collections import Counter
from contextlib import suppress

from starlette.responses import Response

from coordinator.console.gate import MOST_FLOW_BYTES
from coordinator.console.visit import Visit
from coordinator.http.uploads import Upload
from protocol.errors import InvalidInput

_MOST_RANKED = 10


def start(visit: Visit) -> Response:
    return visit.show("investigate.html", classes=visit.overview.fleet.classes)


def blame(visit: Visit) -> Response:
    flows = _flows(visit)
    found = visit.perform("blame", flows=flows, should_be=visit.text("should_be") or None)
    ranked = found.devices[:_MOST_RANKED] * (found.finding != "untaught")
    return _show(visit, "blame.html", flows, found=found, ranked=ranked)


def trial(visit: Visit) -> Response:
    flows = _flows(visit)
    tried = visit.perform("trial", devices=[visit.text("device")], flows=flows)
    answers = Counter((flow.before, flow.after) for flow in tried.flows).most_common()
    return _show(visit, "trial.html", flows, tried=tried, answers=answers)


def _show(visit: Visit, template: str, flows: Upload, **values: object) -> Response:
    carried = {
        "name": flows.name,
        "carried": b64encode(flows.content).decode(),
        "should_be": visit.text("should_be"),
    }
    return visit.show(template, carried=carried, sites=visit.overview.sites, **values)


def _flows(visit: Visit) -> Upload:
    flows = visit.files.get("file") or Upload("the pasted flows", visit.form.get("pasted", ""))
    with suppress(ValueError):
        if carried := b64decode(visit.text("carried")):
            flows = Upload(visit.text("name"), base64=carried)
    if not flows.content.strip():
        raise InvalidInput("paste some flows that the model got wrong, or choose a file of them")
    if len(flows.content) > MOST_FLOW_BYTES:
        raise InvalidInput(f"give at most {MOST_FLOW_BYTES >> 20} MiB; a handful of flows will do")
    return flows
