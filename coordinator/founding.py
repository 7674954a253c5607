"""Create a fleet from the coordinator's own labelled rows."""

from contextlib import closing
from pathlib import Path

import numpy as np

from coordinator.data.dataset import Dataset
from coordinator.data.fitting import fit_encoder
from coordinator.data.leaks import telling_columns
from coordinator.data.splitting import deal, exact_seed_part
from coordinator.enrolment import Entropy
from coordinator.exact.base import first_draft
from coordinator.exact.graphs import exact_graphs
from coordinator.learning import releasing
from coordinator.learning.base import fit_base
from coordinator.networks.engine import engine_for
from coordinator.networks.export import export
from coordinator.networks.network import Network, compute_device
from coordinator.security import broker_files, credentials
from coordinator.security.choice import BrokerChoice
from coordinator.state.ledger import Ledger
from coordinator.state.own_rows import OwnRows
from coordinator.state.records import EXACT, Config, Recipe, own_source
from coordinator.state.store import Store
from edge_sdk.files import legible, new_folder
from protocol.errors import RescindError
from protocol.keys import Identity
from protocol.model import Version
from protocol.ticket import Fleet
from protocol.topics import Topics

_RECIPES = {"edge": Recipe(), EXACT: Recipe(rounds=1)}
_UNTUNED = Recipe(learning_rate=1e-3, tilt=0.0)  # the defaults were tuned for `edge`


def found(
    folder: Path,
    dataset: Dataset,
    *,
    model: str,
    broker: BrokerChoice,
    topic_prefix: str,
    compute: str,
    entropy: Entropy,
    recipe: Recipe | None = None,
) -> None:
    recipe = recipe or _RECIPES.get(model, _UNTUNED)
    identity, topics = Identity(entropy(32)), Topics(topic_prefix, entropy(6).hex())
    random = np.random.default_rng(list(entropy(16)))
    names, device = dataset.classes.names, compute_device(compute)
    seed_rows, validation_rows = _divide(dataset, model, random)
    fleet = Fleet(topics.fleet, broker.url, topic_prefix, identity.public)
    config = Config(
        fleet,
        identity.secret,
        model,
        [names.index(n) for n in dataset.rare],
        recipe,
        broker.embedded,
        dataset.dropped,
        legible(Path(dataset.name).name),
        telling_columns(dataset),
    )

    with new_folder(folder) as staging:
        if config.exact:
            draft = first_draft(dataset.schema, seed_rows, len(names), own_source(0))
            graphs = exact_graphs(draft.encoder.leaves, len(names))
        else:
            encoder = fit_encoder(dataset.schema, seed_rows.flows)
            network = Network(model, encoder.shape, len(names), device)
            graphs, rows = export(network), seed_rows.examples(encoder)
            engine = engine_for(graphs, device, lambda: network)
            base = fit_base(network, engine, encoder, rows, recipe, random, own_source(0))
            draft = Ledger.draft_from(base)
        store = Store(staging, config)
        with closing(store.database):
            store.own_rows["seed"], store.own_rows["validation"] = seed_rows, validation_rows
            first = releasing.sign(store, draft, dataset.classes, graphs, Version(1, 1))
            releasing.release(store, draft, first, "the coordinator's rows alone")
            store.credentials = credentials.first_credentials(fleet.id, broker)
            store.write_files()
            broker_files.refresh(store, home=folder)


def _divide(dataset: Dataset, model: str, random: np.random.Generator) -> tuple[OwnRows, OwnRows]:
    flows = dataset.flows
    seed = (
        exact_seed_part(flows) if model == EXACT else deal(flows, lambda: [0.5, 0.5], random) == 0
    )
    if seed.all() or not seed.any():
        raise RescindError("there are too few distinct rows to keep any for validation; add more")
    names = dataset.classes.names
    return OwnRows.of(dataset.flows[seed], names), OwnRows.of(dataset.flows[~seed], names)
