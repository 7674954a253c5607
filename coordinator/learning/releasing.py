"""Turn a draft into a signed model, and put both in service together."""

from coordinator.learning import alarms
from coordinator.learning.metrics import Answers
from coordinator.state.ledger import Draft
from coordinator.state.records import Release, now
from coordinator.state.store import Store
from edge_sdk.runtime import runtime_for
from protocol.log import ModelReleased
from protocol.model import Classes, Graphs, Model, Version
from protocol.tensors import Tensor


def sign(store: Store, draft: Draft, classes: Classes, graphs: Graphs, version: Version) -> Model:
    weights = Tensor.encode(draft.weights, "float16")
    deployed = weights.decode(graphs.parameters)
    return Model.release(
        store.identity,
        fleet=store.config.fleet.id,
        version=version,
        network=store.config.network,
        classes=classes,
        graphs=graphs,
        encoder=draft.encoder,
        weights=weights,
        threshold=alarms.threshold(store, graphs, draft.encoder, deployed, classes),
    )


def successor(store: Store, draft: Draft, classes: Classes) -> Model:
    """The exact bytes that devices would get, so that audits judge those."""
    epoch, sequence = store.model.version
    return sign(store, draft, classes, store.model.graphs, Version(epoch, sequence + 1))


def validation_answers(store: Store, model: Model, classes: Classes) -> Answers:
    """With `classes` in place of the model's own mask, on the rows of its live classes."""
    rows = store.own_rows.examples("validation", model.encoder).without(classes.masked)
    threshold = model.description.threshold
    return Answers.of(runtime_for(model.graphs), model.weights, rows, classes, threshold)


def release(
    store: Store, draft: Draft, model: Model, cause: str, *, undoable: bool = False
) -> ModelReleased:
    answers = validation_answers(store, model, model.classes)
    figures = answers.macro_f1(), answers.false_alarms(), answers.detected(), answers.recalls()
    with store.database.transaction():
        parent = None if store.releases.next_number() == 1 else store.model.digest
        entry = ModelReleased(model.version, model.digest, parent)
        store.ledger.commit(draft, undoable=undoable)
        store.put_in_service(model, Release(entry, cause, now(), *figures))
    return entry
