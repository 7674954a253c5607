"""Give the model one more class, without changing its answers or whose they are."""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from coordinator.exact.base import check_classes
from coordinator.exact.graphs import exact_graphs
from coordinator.learning import releasing
from coordinator.learning.amending import while_idle
from coordinator.networks.export import export
from coordinator.networks.network import Network, compute_device
from coordinator.state.ledger import HOUSE
from coordinator.state.store import Store
from edge_sdk.readers.flows import MAX_WORD
from edge_sdk.readers.table import fold
from protocol.arrays import Ints
from protocol.errors import RescindError
from protocol.messages import MAX_CLASSES
from protocol.model import Graphs, Model, Version

_HANDICAP = 4.0  # of its logit against the others' mean, until it is trained

Widen = Callable[[Ints], Ints]


def add_class(store: Store, name: str, *, benign: bool) -> None:
    old, name = store.model, name.strip()
    _check(old, name)
    graphs, widen = (_wider_table if store.config.exact else _wider_head)(old)
    classes = replace(
        old.classes,
        names=[*old.classes.names, name],
        benign=old.classes.benign + [len(old.classes.names)] * benign,
    )
    with while_idle(store):
        if store.model.classes != old.classes:
            raise RescindError("the fleet's classes changed meanwhile; try again")
        draft = store.ledger.widen(widen)
        if not store.config.exact:
            draft.book(
                HOUSE, -_HANDICAP * np.eye(1, graphs.parameters, graphs.parameters - 1, "f4")[0]
            )
        epoch, sequence = store.model.version
        model = releasing.sign(store, draft, classes, graphs, Version(epoch, sequence + 1))
        releasing.release(store, draft, model, f"the new class {name}")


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


def _wider_table(model: Model) -> tuple[Graphs, Widen]:
    leaves, classes = model.encoder.leaves, len(model.classes.names) + 1
    check_classes(classes)
    graphs = exact_graphs(leaves, classes)
    return graphs, lambda amount: np.pad(amount.reshape(leaves, -1), ((0, 0), (0, 1))).ravel()


def _wider_head(model: Model) -> tuple[Graphs, Widen]:
    """The new row is the mean of the others: a linear map, so each entry keeps its own part."""
    classes, features = len(model.classes.names), model.graphs.features
    name = model.description.network
    network = Network(name, model.encoder.shape, classes + 1, compute_device("cpu"))
    if network.size != model.graphs.parameters + features + 1:
        raise RescindError(
            f"more than the head of {name} depends on its classes, so none can be added"
        )

    def widen(amount: Ints) -> Ints:
        rows = amount[-classes * (features + 1) : -classes].reshape(classes, features)
        biases = amount[-classes:]
        mean_row, mean_bias = rows.sum(axis=0) // classes, biases.sum() // classes
        return np.concatenate([amount[:-classes], mean_row, biases, [mean_bias]])

    return export(network), widen
