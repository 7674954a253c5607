"""Releases that need no device: undoing a run, and a new false-alarm budget."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from coordinator.learning import alarms, releasing
from coordinator.state.store import Store
from edge_sdk.store import MODEL_FILE
from protocol.errors import RescindError


@contextmanager
def while_idle(store: Store) -> Iterator[None]:
    """A transaction in which a process other than the serving one may release a model."""
    with store.database.transaction():
        if store.runs.unfinished() or store.waiting_requests():
            raise RescindError("a run or a request is under way; wait for it, see `rescind status`")
        yield
        # A crash from here on leaves no file, rather than the model that was just replaced.
        (store.folder / MODEL_FILE).unlink(missing_ok=True)
    store.write_files()


def mend_model_file(store: Store) -> None:
    """After a crash between a release and its file. Whoever may only read leaves it as it is."""
    path = store.folder / MODEL_FILE
    with suppress(OSError, RescindError):  # a command that needs the model reports any damage
        if not path.exists() or path.read_bytes() != store.model.to_bytes():
            store.write_files()


def roll_back(store: Store) -> None:
    """The earlier weights are released under a new version, since devices never go back."""
    with while_idle(store):
        current, draft = store.release, store.ledger.roll_back()
        if draft is None:
            raise RescindError(
                f"model {current.entry.version} comes from {current.cause}; only a training run "
                "can be undone, and only while it is the latest change"
            )
        model = releasing.successor(store, draft, store.model.classes)
        releasing.release(store, draft, model, f"rollback of {current.cause}")


def set_budget(store: Store, percent: float | None) -> None:
    with while_idle(store):
        if percent is not None:
            alarms.check_budget(store, percent)
        store.alarm_budget, draft = percent, store.ledger.draft()
        cause = f"a false-alarm budget of {percent:g}%" if percent else "no false-alarm budget"
        releasing.release(
            store, draft, releasing.successor(store, draft, store.model.classes), cause
        )
