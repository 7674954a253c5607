"""Give the model one more class, without changing its answers or whose they are."""

from collections.abc import Callable

import numpy as np

from coordinator.exact.base import check_classes
from coordinator.exact.graphs import exact_graphs
from coordinator.learning import releasing
from coordinator.learning.amending import while_idle
from coordinator.networks.export import export
from coordinator.networks.network import Network, compute_device
from coordinator.state.store import Store
from edge_sdk.readers.flows import MAX_WORD
from edge_sdk.readers.table import fold
from protocol.arrays import Ints
from protocol.errors import RescindError
from protocol.messages import MAX_CLASSES
from protocol.model import Classes, Graphs, Model, Version

Widen = Callable[[Ints], Ints]


def add_class(store: Store, name: str, *, benign: bool) -> None:
    old, name = store.model, name.strip()
    _check(old, name)
    wider = _wider(store)  # slow, so outside the transaction
    with while_idle(store):
        if store.model.classes != old.classes:
            raise RescindError("the fleet's classes changed meanwhile; try again")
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
    classes = Classes([*old.names, name], old.benign + new * benign, old.masked + new * forgotten)
    draft = store.ledger.widen(widen)
    model = releasing.sign(store, draft, classes, graphs, Version(epoch, sequence + 1))
    releasing.release(
        store, draft, model, f"the {'forgotten' if forgotten else 'new'} class {name}"
    )


def _check(model: Model, name: str) -> None:
    names = list(map(fold, model.classes.names))
    if not (0 < len(name) <= MAX_WORD and name.isprintable()):
        raise RescindError(f"a class's name has 1 to {MAX_WORD} printable characters")
    if fold(name) in names:
        forgotten = names.index(fold(name)) in model.classes.masked
        raise RescindError(f"{name} is {'forgotten' if forgotten else 'a class'}; use another name")
    if meant := model.encoder.schema.renamed.get(fold(name)):
        raise RescindError(f"this fleet reads the label {name} as {meant}; use another name")
    if len(names) >= MAX_CLASSES:
        raise RescindError(f"a fleet has at most {MAX_CLASSES:,} classes")


def _wider(store: Store) -> tuple[Graphs, Widen]:
    return (_wider_table if store.config.exact else _wider_head)(store.model)


def _wider_table(model: Model) -> tuple[Graphs, Widen]:
    leaves, classes = model.encoder.leaves, len(model.classes.names) + 1
    check_classes(classes)
    graphs = exact_graphs(leaves, classes)
    return graphs, lambda amount: np.pad(amount.reshape(leaves, -1), ((0, 0), (0, 1))).ravel()


def _wider_head(model: Model) -> tuple[Graphs, Widen]:
    """The new logit is the others' mean. That never wins, and each entry keeps its part in it."""
    classes, features = len(model.classes.names), model.graphs.features
    name, live = model.description.network, model.classes.live
    network = Network(name, model.encoder.shape, classes + 1, compute_device("cpu"))
    if network.size != model.graphs.parameters + features + 1:
        raise RescindError(
            f"more than the head of {name} depends on its classes, so none can be added"
        )

    def widen(amount: Ints) -> Ints:
        rows = amount[-classes * (features + 1) : -classes].reshape(classes, features)
        biases = amount[-classes:]
        mean_row, mean_bias = rows[live].sum(axis=0) // len(live), biases[live].sum() // len(live)
        return np.concatenate([amount[:-classes], mean_row, biases, [mean_bias]])

    return export(network), widen
