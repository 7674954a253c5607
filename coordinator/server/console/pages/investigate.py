"""From flows that the model got wrong, by blame and a trial, to a removal.

The flows travel from step to step in the page, since the server stores none unasked.
"""

from base64 import b64decode, b64encode
from collections import Counter
from contextlib import suppress

from starlette.responses import Response

from coordinator.incidents.blame import ranked
from coordinator.operations.incidents import Blame, Trial
from coordinator.operations.training import AddRows
from coordinator.operations.uploads import Upload
from coordinator.server.console.context import MOST_FLOW_BYTES, Page, RequestContext
from coordinator.wording import counted
from protocol.errors import InvalidInput

_MOST_RANKED = 10


def start(context: RequestContext) -> Response:
    return context.show("investigate.html", classes=context.overview.fleet.classes)


def blame(context: RequestContext) -> Response:
    flows = _flows(context)
    found = context.run(Blame(flows, context.text("should_be") or None))
    is_attack = context.text("should_be") not in ("", *context.overview.fleet.benign_classes)
    shares = ranked(found, _MOST_RANKED)
    return _show(context, "blame.html", flows, found=found, ranked=shares, can_keep=is_attack)


def keep(context: RequestContext) -> Response:
    kept = context.run(AddRows(_flows(context), context.text("should_be"), check_only=True))
    flows = counted(kept.added.rows, "new flow")
    return context.go("/investigate", f"Kept {flows}. A run that stops catching them is held.")


def trial(context: RequestContext) -> Response:
    flows = _flows(context)
    tried = context.run(Trial([context.text("device")], flows=flows))
    answers = Counter((flow.before, flow.after) for flow in tried.flows).most_common()
    return _show(context, "trial.html", flows, tried=tried, answers=answers)


def _show(context: RequestContext, template: str, flows: Upload, **values: object) -> Response:
    carried = {
        "name": flows.name,
        "carried": b64encode(flows.content).decode(),
        "should_be": context.text("should_be"),
    }
    return context.show(template, carried=carried, sites=context.overview.sites, **values)


def _flows(context: RequestContext) -> Upload:
    if "file" in context.files and context.text("pasted"):
        raise InvalidInput("paste flows or choose a file, but not both")
    flows = context.files.get("file") or Upload("the pasted flows", context.form.get("pasted", ""))
    with suppress(ValueError):
        if carried := b64decode(context.text("carried")):
            flows = Upload(context.text("name"), base64=carried)
    if not flows.content.strip():
        raise InvalidInput("paste some flows that the model got wrong, or choose a file of them")
    if len(flows.content) > MOST_FLOW_BYTES:
        raise InvalidInput(f"give at most {MOST_FLOW_BYTES >> 20} MiB; a handful of flows will do")
    return flows


PAGES = [
    Page("GET /investigate", start),
    Page("POST /investigate/blame", blame, start, is_slow=True, takes_flows=True),
    Page("POST /investigate/keep", keep, start, takes_flows=True),
    Page("POST /investigate/trial", trial, start, is_slow=True, takes_flows=True),
]
