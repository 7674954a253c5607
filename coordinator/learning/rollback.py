"""Undo the last training run, ledger entries included."""

from coordinator.learning import releasing
from coordinator.state.store import Store
from protocol.errors import RescindError


def roll_back(store: Store) -> None:
    """The earlier weights are released under a new version, since devices never go back."""
    with store.database.transaction():
        if store.runs.unfinished() or store.waiting_requests():
            raise RescindError("a run or a request is under way; wait for it, see `rescind status`")
        current, draft = store.release, store.ledger.roll_back()
        if draft is None:
            raise RescindError(
                f"model {current.entry.version} comes from {current.cause}; only a training run "
                "can be undone, and only while it is the latest change"
            )
        model = releasing.successor(store, draft, store.model.classes)
        releasing.release(store, draft, model, f"rollback of {current.cause}")
    store.write_files()
