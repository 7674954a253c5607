"""Take a source's trees out of a forest, and their traces out of everyone's statistics."""

import numpy as np

from coordinator.models.forest.site_trees import base_of
from coordinator.store.ledger import Draft, OwnerStatistics
from coordinator.store.records import class_source, device_of_source
from coordinator.training.environment import Environment
from protocol.arrays import Mask
from protocol.model.statistics import Statistics
from protocol.model.trees import LEAVES


def pruned(env: Environment, sources: set[str]) -> Draft:
    """Without the trees that these sources, or any device that is leaving, have shaped."""
    base, welcome = env.ledger.base, {device.source for device in env.active()}
    doomed = sources | set(filter(device_of_source, base.lineage)) - welcome
    classes = np.array([class_source(index) in sources for index in range(env.classes)])
    forest = [owned if owned and owned.sources.isdisjoint(doomed) else None for owned in base.trees]
    if forest == base.trees and not classes.any():
        return env.ledger.draft()
    draft = Draft.from_base(base_of(base.encoder.schema, forest, env.classes))
    felled = np.repeat([owned is None for owned in forest], LEAVES)
    owners = env.ledger.statistics(env.ledger.draft())
    for done, owned in enumerate(owners.values()):
        env.progress("dropping trees", done / len(owners))
        left = _without(owned.packed.unpack(), felled, classes)
        if left.rows.any() and owned.source not in sources:
            draft.statistics[owned.owner] = OwnerStatistics.of(
                owned.owner, owned.source, left, len(felled)
            )
    return draft


def _without(statistics: Statistics, felled: Mask, classes: Mask) -> Statistics:
    """As the owner would count them: a felled tree's rows all reach its place's single leaf."""
    width, leaves = len(felled), np.arange(len(felled))
    merged = np.where(felled, leaves - leaves % LEAVES, leaves)
    labels, first, second = statistics.places(width)
    cells, kept = (labels * width + merged[first]) * width + merged[second], ~classes[labels]
    return Statistics.gathered(statistics.rows * ~classes, cells[kept], statistics.counts[kept])
