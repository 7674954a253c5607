"""Releases that need no device: undoing a run, a pause, a false-alarm budget and a new class."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from coordinator.data.dataset import class_name
from coordinator.models import family_of
from coordinator.models.family import Widen
from coordinator.store.folder import Store
from coordinator.store.queries import Calibration
from coordinator.training import release
from coordinator.training.release import rows_needed
from edge_sdk.common.readers.tables.table import fold
from edge_sdk.common.storage.layout import MODEL_FILE
from protocol.errors import InvalidInput, RescindError, WrongState
from protocol.model.manifest import Classes, Graphs, Model, Version
from protocol.wire.messages import MAX_CLASSES


@contextmanager
def while_idle(store: Store) -> Iterator[None]:
    """A transaction in which a process other than the serving one may release a model."""
    with store.database.transaction():
        _require_idle(store)
        yield
        _drop_model_file(store)
    store.write_files()


def _require_idle(store: Store) -> None:
    if store.runs.unfinished() or store.waiting_requests():
        raise WrongState("a run or a request is under way; wait for it, see `rescind status`")


def _drop_model_file(store: Store) -> None:
    """A crash from here on leaves no file, rather than the model that was just replaced."""
    (store.folder / MODEL_FILE).unlink(missing_ok=True)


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
            raise WrongState(
                f"model {current.entry.version} comes from {current.cause}; only a training run "
                "can be undone, and only while it is the latest change"
            )
        model = release.successor(store, draft, store.model.classes)
        release.put_in_service(store, draft, model, f"rollback of {current.cause}")


def set_paused(store: Store, names: Sequence[str], *, paused: bool) -> None:
    """Where what they gave can be put back later, it also leaves the model in service."""
    family = family_of(store.network)
    with store.database.transaction():
        for member in map(store.member, dict.fromkeys(names)):
            if member.state != "active" or member.paused == paused:
                state = member.state if member.state != "active" else "paused" if paused else ""
                raise WrongState(f"{member.name} is {state or 'not paused'}; nothing has changed")
            member.paused = paused
            store.acknowledged = {
                k: v for k, v in store.acknowledged.items() if k != f"paused/{member.name}"
            }
            store.members[member.name] = member
        owners = {member.pseudonym for member in store.members.values() if member.paused}
        classes = store.model.classes
        if draft := family.paused(store.ledger, classes.masking(store.excluded_classes()), owners):
            _require_idle(store)
            cause = "a pause" if paused else "the end of a pause"
            release.put_in_service(store, draft, release.successor(store, draft, classes), cause)
            _drop_model_file(store)
    store.write_files()


def set_budget(store: Store, percent: float | None, sites: Calibration | None = None) -> None:
    """On the coordinator's rows, unless the `sites` have been asked."""
    with while_idle(store):
        if percent is not None:
            _require_rows(store, percent, sites)
        store.alarm_budget, draft = percent, store.ledger.draft()
        store.site_thresholds = {sites.weights: sites.threshold} if sites else None
        cause = f"a false-alarm budget of {percent:g}%" if percent else "no false-alarm budget"
        model = release.successor(store, draft, store.model.classes)
        release.put_in_service(store, draft, model, f"{cause} at the sites" if sites else cause)


def _require_rows(store: Store, percent: float, sites: Calibration | None) -> None:
    if sites and sites.weights != store.model.scoring_digest:
        raise WrongState("a new model came between; try again")
    held, needed = sites.rows if sites else release.own_benign_rows(store), rows_needed(percent)
    if held < needed:
        rows = "rows that the sites hold back" if sites else "validation rows"
        other = "" if sites else ", or serve the fleet so that the sites' rows can be used"
        raise WrongState(
            f"a budget of {percent:g}% takes {needed:,} distinct benign {rows}, and there "
            f"are {held:,}; raise it, or give more with `rescind data add`{other}"
        )


def add_class(store: Store, name: str, *, benign: bool) -> None:
    """Without changing the model's answers, or whose they are."""
    old, name = store.model, class_name(name)
    _check_name(old, name)
    wider = _wider(store)  # slow, so outside the transaction
    with while_idle(store):
        if store.model.classes != old.classes:
            raise WrongState("the fleet's classes changed meanwhile; try again")
        release_wider(store, name, benign=benign, wider=wider)


def release_wider(
    store: Store,
    name: str,
    *,
    benign: bool = False,
    forgotten: bool = False,
    wider: tuple[Graphs, Widen] | None = None,
) -> None:
    graphs, widen = wider or _wider(store)
    old, (epoch, sequence) = store.model.classes, store.model.version
    new = [len(old.names)]
    harmless, masked = new if benign else [], new if forgotten else []
    classes = Classes([*old.names, name], old.benign + harmless, old.masked + masked)
    draft = store.ledger.widen(widen)
    model = release.sign(store, draft, classes, graphs, Version(epoch, sequence + 1))
    release.put_in_service(
        store, draft, model, f"the {'forgotten' if forgotten else 'new'} class {name}"
    )


def _check_name(model: Model, name: str) -> None:
    names = list(map(fold, model.classes.names))
    if fold(name) in names:
        forgotten = names.index(fold(name)) in model.classes.masked
        raise WrongState(f"{name} is {'forgotten' if forgotten else 'a class'}; use another name")
    if meant := model.encoder.schema.renamed.get(fold(name)):
        raise WrongState(f"this fleet reads the label {name} as {meant}; use another name")
    if len(names) >= MAX_CLASSES:
        raise InvalidInput(f"a fleet has at most {MAX_CLASSES:,} classes")


def _wider(store: Store) -> tuple[Graphs, Widen]:
    return family_of(store.network).widen(store.model)
