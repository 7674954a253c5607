"""A receipt in plain words, as one page for the person who asked.

It follows from the bundle alone, and names no device and no class but the one that was forgotten.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from html import escape

from edge_sdk.common.cli.shell import printable
from edge_sdk.common.verification import Assurance
from protocol.parsing import from_json
from protocol.receipts.statement import Removal
from protocol.receipts.withdrawal import Withdrawal

_ASKERS = {
    "owner": "The operator of the service",
    "operator": "The operator of the service",
    "device": "The gateway that held the records",
}
_CONFIDENTIAL = """<p class="verdict partial"><b>Confidential: for the auditor alone.</b> This
bundle holds every gateway's counts, and so tells as much about their traffic as the operator's
server knows. Delete it after the audit. Its export was logged.</p>"""
_STYLE = """
@page { margin: 16mm; }
body { max-width: 42rem; margin: 0 auto; padding: 2rem 1.2rem; color: #1b2430; background: #fff;
  font: 16px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { margin: 0; font-size: 1.8em; }
h2 { margin: 1.1em 0 .2em; font-size: 1.1em; break-after: avoid; }
p { margin: .35em 0; }
.verdict { margin: 1em 0; padding: .6em .9em; border: 2px solid #146c3c; border-radius: 8px;
  font-size: 1.1em; }
.partial { border-color: #855400; }
dl { display: grid; grid-template-columns: max-content 1fr; gap: .1em 1.2em; margin: .4em 0; }
dt, footer { color: #586474; }
dd { margin: 0; }
code { display: block; margin: .4em 0; padding: .4em .7em; border: 1px solid #dce1e7;
  border-radius: 6px; font-size: .85em; }
footer { margin-top: 1.4em; font-size: .8em; }
@media print { body { max-width: none; padding: 0; font-size: 10.5pt; } }
"""


def certificate(removal: Removal, assurance: Assurance) -> str:
    request, open_points = removal.request, list(outstanding(removal))
    facts = {
        "Request": f"Number {request.number}",
        "Reference": request.reference,
        "Asked by": _ASKERS["device"] if request.consent else _ASKERS.get(request.role, ""),
        "Received": _moment(request.received),
        "Completed" if removal.is_final else "As it stood": _moment(removal.issued),
    }
    listed = "".join(f"<dt>{name}</dt><dd>{_text(f)}</dd>" for name, f in facts.items() if f)
    is_whole = removal.strength == "exact" and not open_points
    title = "Certificate of erasure" if removal.is_final else "Interim certificate of erasure"
    names_address = (
        bool(request.selector and request.selector.networks) and not assurance.has_inputs
    )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<link rel="icon" href="data:,">
<title>{title}, request {request.number}</title>
<style>{_STYLE}</style>
</head>
<body>
<h1>{title}</h1>
{_CONFIDENTIAL if assurance.has_inputs else ""}
<p>Small computers, called gateways, keep records of network connections. From those, a program
called the model learns to recognise attacks.</p>
<p class="verdict{"" if is_whole else " partial"}"><b>{_verdict(removal, open_points)}</b></p>
<dl>{listed}</dl>
<h2>What was asked</h2>
{_paragraphs(_asked(removal))}
<h2>What was deleted</h2>
{_paragraphs(deleted(removal))}
<h2>Is the model free of it?</h2>
{_paragraphs(in_the_model(removal))}
<h2>What is outstanding</h2>
{_paragraphs(open_points or ["Nothing, among the records that this system keeps."])}
<h2>How strong is the proof?</h2>
{_paragraphs(_strength(removal, assurance))}
<h2>How to check this</h2>
<p>The proof is not this page but the signed file that comes with it, receipt.json. With that and
the operator's public key, anyone who has the free program Rescind can run, in their folder:</p>
<code>rescind-edge verify . --key coordinator.pub{" --address ADDRESS" if names_address else ""}{" --recompute" if assurance.has_inputs else ""}</code>
<p>It must answer “Authentic: yes”. With “--certificate” added, it makes this page again, from what it has checked.</p>
<footer>What a gateway deleted rests on its own signed word. Logs and backups that are kept outside
this system are not covered. Fleet {_text(removal.fleet)}, model {removal.after.version}
({_text(removal.after.digest[:16])}).</footer>
</body>
</html>
"""  # noqa: E501


def _verdict(removal: Removal, open_points: list[str]) -> str:
    if not removal.is_final:
        return "This request is not complete yet. A final certificate will replace this one."
    if not removal.is_complete:
        return "This request could be carried out only in part; see below."
    if _found_nothing(removal):
        verdict = "No such record was found."
    elif _never_trained(removal):
        verdict = "These records were deleted. The model had never learned from them."
    else:
        verdict = {
            "exact": "The model is now exactly free of these records.",
            "approximate": "The model is now approximately free of these records.",
            "suppressed": "The model no longer uses these records, but is not yet free of them.",
        }[removal.strength]
    return f"{verdict} Some points are outstanding; see below." if open_points else verdict


def _asked(removal: Removal) -> Iterator[str]:
    request, count = removal.request, len(removal.request.subjects)
    gateways = _counted(count, "gateway")
    if selector := request.selector:
        where = f"at {gateways}" if count else "wherever this system keeps them"
        yield f"To erase the records of connections {selector.describe()}, {where}."
        if selector.keep_out:
            yield "Also to refuse such records in the future."
        if selector.networks:
            yield "Only a fingerprint of each address is kept, so this page cannot show it."
        if selector.is_keyed:
            yield "Checking an address takes the secret opening that came with this. Keep it safe."
    else:
        yield {
            "device": f"To remove {gateways}, with all the records held there.",
            "rows": "To erase some of the records that one gateway held.",
            "class": f"To erase all records of the kind “{' '.join(request.subjects)}”.",
            "own": "To erase some of the records that the operator's own server held.",
        }[request.scope]


def deleted(removal: Removal) -> Iterator[str]:
    request = removal.request
    if erased := removal.erased:
        server = " and the operator's server" if request.order and (not request.subjects) else ""
        searched = f"The search covered {_counted(erased.searched, 'gateway')}{server}."
        count = erased.found.flows + erased.found.remembered
        found = f"and deleted {_counted(count, 'record')}" if count else "none"
        yield f"{searched} {'It found' if removal.is_final else 'So far it found'} {found}."
        if erased.found.remembered:
            yield (
                f"Of those, {erased.found.remembered:,} had only been kept among recent alerts, "
                "from which the model does not learn."
            )
        return
    if request.scope == "own":
        yield f"The server deleted {request.subjects[0].replace('rows', 'different records')}."
        return
    if request.consent and (rows := from_json(request.consent.withdrawal.body, Withdrawal).rows):
        yield f"The request covered {_counted(rows, 'record')}."
    waiting = set(removal.unconfirmed) & set(removal.affected or removal.unconfirmed)
    yield (
        "The records were ordered deleted, but not every gateway had confirmed that yet."
        if waiting
        else "Every gateway that held them has confirmed that it deleted them."
    )


def in_the_model(removal: Removal) -> Iterator[str]:
    erased = removal.erased
    these = "These records" if removal.is_complete else "The records that were found"
    if _never_trained(removal):
        yield "Nothing that was found had to be taken out of the model."
    elif removal.strength == "exact":
        yield f"{these} have no part in the model that came out of this request."
    elif removal.strength == "suppressed":
        yield (
            "The model is not yet free of these records. Its answers were changed, but what it "
            "learned from them stays inside it until it is trained again from the start."
        )
    else:
        yield (
            "What the model had learned from these records was taken out by a shortcut, so "
            "traces may remain until it is trained again from the start."
        )
        if removal.is_complete:
            yield (
                "A test with secret marker records showed that it has forgotten."
                if removal.forgetting_shown
                else "The tests could not show that it has forgotten."
            )
    if erased and erased.forgetful:
        yield (
            f"{_gateways(erased.forgetful)} no longer held all the records that the model had "
            "learned from. Those could not be searched, so all of them were taken out too."
        )
    if erased and erased.awaited:
        yield "The model may still hold what it learned from such records at the other gateways."


def outstanding(removal: Removal) -> Iterator[str]:
    erased, unconfirmed = removal.erased, set(removal.unconfirmed)
    absent = {*erased.outstanding, *erased.gone} if erased else set()
    if erased and erased.awaited:
        deadline = f" by {_moment(erased.deadline)}" if erased.deadline else ""
        yield (
            f"{_gateways(len(erased.awaited))} could not be reached yet, and may hold such "
            f"records. The order waits. If it is not carried out{deadline}, all that came from "
            "there is taken out of the model."
        )
    if erased and (dropped := len(erased.outstanding) - len(erased.awaited)):
        yield (
            f"{_gateways(dropped)} could not search, and "
            "may still hold such records. All that came from there was taken out of the model "
            "instead, and stays out until the erasure has been carried out there."
        )
    if erased and erased.gone:
        yield (
            f"{_gateways(len(erased.gone))} never searched. The operator has declared the "
            "equipment gone for good. All that came from there was taken out of the model. "
            "Such records may remain wherever it now is."
        )
    if others := len(unconfirmed - absent):
        yield (
            f"{_gateways(others)} had not yet confirmed deleting the "
            "earlier model, or the records. The operator can give you later confirmations."
        )
    if erased and erased.found.unsearched:
        yield (
            f"{_counted(erased.found.unsearched, 'stored record').capitalize()} could not be "
            "searched, for want of an address or a time. Any such record among those is still "
            "stored, and may be in the model."
        )
    if erased and erased.earlier_traces:
        yield (
            "Records that were removed earlier could not be searched. Traces of them may remain "
            "in the model until it is trained again from the start."
        )


def _strength(removal: Removal, assurance: Assurance) -> Iterator[str]:
    yield "Attested: the operator's server has signed all of the above."
    if assurance.witnesses:
        yield (
            f"Witnessed: {_counted(assurance.witnesses, 'gateway')} signed the server's log with "
            "this request and its model in it. The server cannot show them another history unseen."
        )
    else:
        yield "Witnessed: by no gateway, as far as these files show."
    if found := assurance.recomputed:
        yield (
            f"Recomputed: model {found.model} was worked out again from the signed counts of "
            f"{_counted(found.devices, 'gateway')}, and came out the same."
        )
        if found.own_rows or removal.request.scope == "own":
            yield "What the server's own records hold still rests on its word."
    else:
        yield "Recomputed: not for this page. What the model is free of rests on the server's word."


def _never_trained(removal: Removal) -> bool:
    erased = removal.erased
    return erased is not None and not (erased.found.flows or erased.affected)


def _found_nothing(removal: Removal) -> bool:
    return _never_trained(removal) and not (removal.erased and removal.erased.found.remembered)


def _gateways(count: int) -> str:
    return _counted(count, "gateway").capitalize()


def _counted(count: int, noun: str) -> str:
    return f"one {noun}" if count == 1 else f"{count:,} {noun}s"


def _moment(moment: datetime) -> str:
    return f"{moment.astimezone(timezone.utc):%Y-%m-%d %H:%M} UTC"


def _paragraphs(texts: Iterable[str]) -> str:
    return "\n".join(f"<p>{_text(text)}</p>" for text in texts)


def _text(text: str) -> str:
    return escape(printable(text))
