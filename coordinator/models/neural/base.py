"""The base: an encoder and a warm start that the coordinator's seed rows alone have shaped."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from coordinator.data.encoder import fit_encoder
from coordinator.models.family import Progress
from coordinator.store.ledger import Balance
from coordinator.store.records import Recipe, class_source
from coordinator.training.environment import Environment
from coordinator.training.learning_rates import cosine
from edge_sdk.common.learning.runtime import Engine
from edge_sdk.common.learning.training import Examples, Optimiser, logit_offsets
from protocol.arrays import one_hot
from protocol.errors import WrongState
from protocol.model.encoder import Encoder
from protocol.model.manifest import Model

if TYPE_CHECKING:
    from coordinator.models.neural.network import Network


def fit_base(
    network: "Network",
    engine: Engine,
    encoder: Encoder,
    seed_rows: Examples,
    recipe: Recipe,
    random: np.random.Generator,
    source: str,
    progress: Progress,
) -> Balance:
    weights = network.initial_weights(int(random.integers(2**32)))
    optimiser, counts = Optimiser(engine.graphs), seed_rows.counts(network.classes)
    offsets = np.tile(logit_offsets(counts, counts, recipe.tilt), (engine.graphs.batch, 1))
    rates = cosine(recipe.learning_rate, recipe.warm_start_steps)
    draws = seed_rows.draw(random, len(rates), engine.graphs.batch, tilt=recipe.tilt)
    for step, rows in enumerate(draws):
        targets = one_hot(seed_rows.labels[rows], network.classes)
        gradient = engine.gradient(weights, seed_rows.inputs[rows], targets, offsets)
        weights -= optimiser.descent(gradient, rates[step])
        progress("fitting the base", step / len(rates))
    return Balance.of(weights, encoder, [source, *map(class_source, np.unique(seed_rows.labels))])


def clean_base(env: Environment) -> Balance:
    """The stored base, or a new one if a class or own rows that are to go have shaped it."""
    base, excluded = env.ledger.base, env.excluded_classes()
    source = env.own_source  # read before the rows, which may change meanwhile
    if source in base.lineage and base.lineage.isdisjoint(map(class_source, excluded)):
        return base
    rows = env.raw_seed_rows().required()
    encoder = fit_encoder(base.encoder.schema, rows.flows, like=base.encoder)
    examples, network = rows.examples(encoder), network_of(env)
    return fit_base(
        network, env.engine, encoder, examples, env.recipe, env.random, source, env.progress
    )


def network_of(env: Environment) -> "Network":
    """Built late: on a CPU, most work on a user's model goes on if its code is lost."""
    build = partial(network_for, env.model, env.compute)
    return env.cached("network", env.model.description.graphs, build)


def network_for(model: Model, compute: str) -> "Network":
    from coordinator.models.neural.network import Network, compute_device

    name, classes = model.description.network, len(model.classes.names)
    network = Network(name, model.encoder.shape, classes, compute_device(compute))
    if network.size != model.graphs.parameters:
        raise WrongState(f"the model {name} has changed since `init`; restore it")
    return network
