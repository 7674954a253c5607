"""The files that go with a receipt: for whoever asked, and for an auditor."""

from collections.abc import Collection
from typing import Literal

import msgspec

from coordinator.fleet.wipes import Wipes
from coordinator.fleet.witnesses import witnesses
from coordinator.store.folder import Store
from coordinator.store.ledger import HOUSE, OwnerStatistics
from coordinator.store.records import Request, SignedRemoval
from edge_sdk.common import verification as files
from edge_sdk.common.certificate import certificate
from edge_sdk.common.storage.layout import MODEL_FILE
from edge_sdk.common.verification import Assurance
from protocol.errors import WrongState
from protocol.receipts.inputs import OWN_ROWS, Input, Inputs, deletion_id
from protocol.receipts.log import RequestReceived
from protocol.receipts.selector import opening
from protocol.receipts.statement import Removal

Extra = Literal["nothing", "opening", "model", "inputs"]  # the inputs come with the model


def bundle(
    store: Store, number: int, extra: Extra, groups: Collection[str] = ()
) -> dict[str, bytes]:
    """Of the latest receipt. With `groups`, it has no witness from any other."""
    with store.database.snapshot():  # the model and the log of one moment
        signed, line = _latest(store, number), [r.entry for r in store.releases.values()]
        if (removal := signed.removal).after not in line:
            again = [r.number for r in store.requests.values() if r.repeats == number]
            raise WrongState(
                f"this fleet was restored from before request {number}; "
                + (f"export request {again[-1]}, which repeats it" if again else "use its receipt")
            )
        line = line[line.index(removal.after) :]
        seen = witnesses(store, line, RequestReceived(removal.request.commitment()), groups)
        assurance = Assurance(len(seen.keys), has_inputs=extra == "inputs")
        found = {
            files.BUNDLED_RECEIPT: signed.receipt,
            files.BUNDLED_CERTIFICATE: certificate(removal, assurance).encode(),
            files.BUNDLED_WIPES: Wipes(store).confirmations(removal).sign(store.identity),
            files.BUNDLED_WITNESSES: msgspec.json.encode(seen),
        }
        if extra in ("model", "inputs"):
            found[MODEL_FILE] = store.model.to_bytes()
            found[files.BUNDLED_DESCENT] = msgspec.json.encode(store.prove(line))
        if extra == "inputs":
            found[files.BUNDLED_INPUTS] = msgspec.msgpack.encode(_inputs(store, removal))
        if extra == "opening" and (order := removal.request.order) and order.is_keyed:
            secret = opening(store.config.secret, order.salt)
            found[files.BUNDLED_OPENING] = f"{secret.hex()}\n".encode()
    return found


def _latest(store: Store, number: int) -> SignedRemoval:
    request: Request = store.request(number)
    while request.followed_by and store.requests[request.followed_by].receipt:
        request = store.requests[request.followed_by]
    if not request.latest:
        raise WrongState(f"request {number} is {request.state}, and has no receipt yet")
    return request.latest


def _inputs(store: Store, removal: Removal) -> Inputs:
    if store.release.entry.solve is None:
        raise WrongState(
            "only a forest with fixed trees can be recomputed; export it --with-model instead"
        )
    held, order = store.ledger.statistics(store.ledger.draft()), removal.request.order
    members = {member.pseudonym: member for member in store.members_in_brief.values()}

    def of(owned: OwnerStatistics) -> Input:
        if not (signed := owned.signed):
            return Input(owned.packed, salt=owned.salt)
        if not order or deletion_id(order.id) in signed.stated.deletions:
            return Input(owned.packed, signed)
        disks = Wipes(store).installations(members[owned.owner])
        return Input(
            owned.packed, signed, wipe=next(d.statement for d in disks if d.key == signed.key)
        )

    listings = store.log.listings
    listed = (each.device for each in listings if each.digest)
    return Inputs(listings, {n: of(held[HOUSE if n == OWN_ROWS else n]) for n in listed})
