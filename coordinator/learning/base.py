"""The base: an encoder and a warm start that the coordinator's seed rows alone have shaped."""

from collections.abc import Callable

import numpy as np

from coordinator.data.fitting import fit_encoder
from coordinator.learning.context import Context
from coordinator.learning.schedule import cosine
from coordinator.networks.network import Network
from coordinator.state.ledger import Balance
from coordinator.state.records import Recipe, class_source
from edge_sdk.runtime import Engine
from edge_sdk.training import Examples, Optimiser, logit_offsets
from protocol.arrays import one_hot
from protocol.encoder import Encoder


def fit_base(
    network: Network,
    engine: Engine,
    encoder: Encoder,
    seed_rows: Examples,
    recipe: Recipe,
    random: np.random.Generator,
    source: str,
    progress: Callable[[str, float], None] = lambda activity, share: None,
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


def clean_base(context: Context) -> Balance:
    """The stored base, or a new one if a class or own rows that are to go have shaped it."""
    store = context.store
    base, excluded = store.ledger.base, store.excluded_classes()
    source = store.own_source  # read before the rows, which may change meanwhile
    if source in base.lineage and base.lineage.isdisjoint(map(class_source, excluded)):
        return base
    rows = store.own_rows["seed"].without(excluded).required()
    encoder = fit_encoder(base.encoder.schema, rows.flows, like=base.encoder)
    return fit_base(
        context.network,
        context.engine,
        encoder,
        rows.examples(encoder),
        context.recipe,
        context.random,
        source,
        context.progress,
    )
