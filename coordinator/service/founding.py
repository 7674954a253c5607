"""Create a fleet from the coordinator's own labelled rows, or from its classes alone."""

from contextlib import closing
from pathlib import Path

import numpy as np

from coordinator.data.dataset import Dataset, telling_columns
from coordinator.fleet.enrolment import Entropy
from coordinator.fleet.pki import broker_files, credentials
from coordinator.fleet.pki.broker_choice import BrokerChoice
from coordinator.models import family_of
from coordinator.models.family import Founding, ModelFamily, Progress, unseen
from coordinator.requests.own_rows import note_origins
from coordinator.store.folder import Store
from coordinator.store.own_rows import OwnRows
from coordinator.store.records import Config, Recipe, own_source
from coordinator.training import release
from edge_sdk.common.storage.files import legible, new_folder
from protocol.crypto.keys import Identity
from protocol.model.manifest import Version
from protocol.wire.ticket import Fleet
from protocol.wire.topics import Topics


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
    progress: Progress = unseen,
) -> None:
    family, names = family_of(model), dataset.classes.names
    family.prepare(compute)
    recipe = recipe or family.recipe(model)
    identity, topics = Identity(entropy(32)), Topics(topic_prefix, entropy(6).hex())
    random = np.random.default_rng(list(entropy(16)))
    seed_rows, validation_rows = _divide(dataset, family, random)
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
        draft, graphs = family.found(
            Founding(
                model,
                dataset.schema,
                dataset.classes,
                seed_rows,
                own_source(0),
                recipe,
                random,
                compute,
                progress,
            )
        )
        store = Store(staging, config)
        with closing(store.database):
            store.own_rows["seed"], store.own_rows["validation"] = seed_rows, validation_rows
            note_origins(store, dataset.flows, list(map(names.index, dataset.flows.labels)))
            first = release.sign(store, draft, dataset.classes, graphs, Version(1, 1), model)
            cause = "the coordinator's rows alone" if len(dataset.flows) else "no rows"
            release.put_in_service(store, draft, first, cause)
            store.credentials = credentials.first_credentials(fleet.id, broker)
            store.write_files()
            broker_files.refresh(store, home=folder)


def _divide(
    dataset: Dataset, family: ModelFamily, random: np.random.Generator
) -> tuple[OwnRows, OwnRows]:
    seed, names = family.divide(dataset.flows, random), dataset.classes.names
    return OwnRows.of(dataset.flows[seed], names), OwnRows.of(dataset.flows[~seed], names)
