"""Issue and verify receipts. The numbered checks are those of `docs/receipts.md`."""

from itertools import pairwise
from typing import Literal

import msgspec
from msgspec import Struct

from protocol.crypto import dsse
from protocol.crypto.keys import sha256
from protocol.errors import Rejected, VerificationError
from protocol.model.manifest import Model
from protocol.parsing import from_json
from protocol.receipts.commitment import Turn
from protocol.receipts.log import (
    CanaryIssued,
    Entry,
    Excerpt,
    ModelReleased,
    ReceiptIssued,
    RequestReceived,
    leaf,
)
from protocol.receipts.statement import Removal
from protocol.receipts.withdrawal import Withdrawal

PAYLOAD_TYPE = "application/vnd.in-toto+json"
MAX_RECEIPT = 16 * 2**20


class _Subject(Struct, frozen=True):
    name: str
    digest: dict[str, str]


class _Statement(Struct, frozen=True, rename={"type": "_type", "predicate_type": "predicateType"}):
    type: Literal["https://in-toto.io/Statement/v1"]
    subject: list[_Subject]
    predicate_type: Literal["urn:rescind:removal:v1"]
    predicate: Removal


class Receipt(dsse.Envelope, frozen=True):
    """A DSSE envelope with one more field, which other DSSE readers ignore."""

    log: Excerpt

    def to_bytes(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


def statement(removal: Removal) -> bytes:
    return msgspec.json.encode(
        _Statement(
            "https://in-toto.io/Statement/v1", _subject(removal), "urn:rescind:removal:v1", removal
        )
    )


def entries(removal: Removal, payload: bytes) -> list[Entry]:
    """The log entries that a receipt must prove."""
    return [
        *(CanaryIssued(test.device, test.canary.commitment()) for test in removal.canaries),
        removal.before,
        RequestReceived(removal.request.commitment()),
        removal.after,
        ReceiptIssued(sha256(payload).hex()),
    ]


def verify(data: bytes, key: bytes) -> Removal:
    """What an authentic receipt states. Anything else raises `VerificationError`."""
    if len(data) > MAX_RECEIPT:
        raise VerificationError(f"a receipt has at most {MAX_RECEIPT // 2**20} MiB")
    try:
        receipt = from_json(data, Receipt)
        signed = from_json(receipt.verified(key, PAYLOAD_TYPE), _Statement)  # 1
        removal = signed.predicate
        if signed.subject != _subject(removal) or removal.after.parent != removal.before.digest:
            raise VerificationError("its models do not follow one another")  # 2
        places = receipt.log.verified(key, removal.fleet)  # 3
        _check_order(places, entries(removal, receipt.content))  # 4
        _check_consent(removal)  # 5
    except Rejected as error:
        raise VerificationError(str(error)) from error
    return removal


def _subject(removal: Removal) -> list[_Subject]:
    digests = {"model": removal.after.digest, "model.rescind": removal.model_file}
    return [_Subject(name, {"sha256": digest}) for name, digest in digests.items() if digest]


def _check_order(places: dict[bytes, int], needed: list[Entry]) -> None:
    if any(leaf(entry) not in places for entry in needed):
        raise VerificationError("a log entry that it relies on is not proven")
    *canaries, before, request, after, receipt = (places[leaf(entry)] for entry in needed)
    if any(canary > before for canary in canaries):
        raise VerificationError("a canary was logged only after the model that it tests")
    if not max(before, request) < after < receipt:
        raise VerificationError("its events were logged in an impossible order")


def _check_consent(removal: Removal) -> None:
    request = removal.request
    if consent := request.consent:
        withdrawal = Withdrawal.verify(consent.withdrawal, consent.key, removal.fleet)
        if (withdrawal.scope, withdrawal.selector) != (request.scope, request.selector):
            raise VerificationError("the device asked for something else")
        previous = b""
        for number, watched in enumerate(removal.steering.rounds if removal.steering else [], 1):
            Turn(removal.fleet, withdrawal.id, number, previous).check(
                watched.commitment, consent.key
            )
            previous = watched.commitment.digest


def verify_descent(proof: bytes, key: bytes, removal: Removal, model: Model) -> list[ModelReleased]:
    """Every release from the cleaned model to this one, by an excerpt of the log."""
    try:
        places = from_json(proof, Excerpt).verified(key, removal.fleet)
        line = [from_json(entry, ModelReleased) for entry in sorted(places, key=places.__getitem__)]
    except Rejected as error:
        raise VerificationError(f"the proof of descent is not authentic: {error}") from error
    ends = (line[0], line[-1].version, line[-1].digest) if line else None
    unbroken = all(later.parent == earlier.digest for earlier, later in pairwise(line))
    if not unbroken or ends != (removal.after, model.version, model.digest):
        raise VerificationError("the log does not lead from the cleaned model to this one")
    return line
