"""Bundle a receipt with today's model, the proof of its descent, and the wipes signed since."""

from pathlib import Path

import msgspec

from coordinator.fleet.wipes import Wipes
from coordinator.store.folder import Store
from edge_sdk.common.storage.files import new_folder, write_atomically
from edge_sdk.common.storage.layout import MODEL_FILE
from edge_sdk.common.verification import BUNDLED_DESCENT, BUNDLED_RECEIPT, BUNDLED_WIPES
from protocol.errors import WrongState


def export(store: Store, number: int, folder: Path) -> None:
    with store.database.transaction():  # the model and the log of one moment
        request, line = store.request(number), [r.entry for r in store.releases.values()]
        if not request.receipt or request.removal is None:
            raise WrongState(f"request {number} is {request.state}, and has no receipt yet")
        if request.removal.after not in line:
            again = [r.number for r in store.requests.values() if r.repeats == number]
            raise WrongState(
                f"this fleet was restored from before request {number}; "
                + (f"export request {again[-1]}, which repeats it" if again else "use its receipt")
            )
        files = {
            BUNDLED_RECEIPT: request.receipt,
            MODEL_FILE: store.model.to_bytes(),
            BUNDLED_DESCENT: msgspec.json.encode(
                store.prove(line[line.index(request.removal.after) :])
            ),
            BUNDLED_WIPES: Wipes(store).confirmations(request.removal).sign(store.identity),
        }
    with new_folder(folder) as staging:
        for name, content in files.items():
            write_atomically(staging / name, content)
