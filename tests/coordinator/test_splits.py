"""No flow is on two sides of a split."""

import dataclasses

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.demo.datasets import FOLDS, split, synthetic_dataset
from protocol.model.encoder import Flows


def with_copies():
    """A third of the flows occur twice, some of them under another label."""
    dataset = synthetic_dataset(600, seed=1)
    copies = dataset.flows[np.arange(200)]
    copies.labels[:50] = "Flood"
    return dataclasses.replace(dataset, flows=Flows.concatenate([dataset.flows, copies]))


DATASET = with_copies()


def vectors(flows):
    return {numbers.tobytes() for numbers in flows.numbers}


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(0, 1000))
def test_identical_flows_stay_together_and_none_is_lost(devices, seed):
    parts = split(DATASET, devices, seed)
    sides = [*parts.devices, parts.coordinator, parts.test]

    assert sum(map(len, sides)) == len(DATASET.flows)
    assert sum(len(vectors(side)) for side in sides) == len(vectors(DATASET.flows))
    assert set(parts.coordinator.labels) == set(parts.test.labels) == set(DATASET.classes.names)


def test_the_folds_test_each_flow_once():
    tests = [vectors(split(DATASET, 3, seed=fold, fold=fold).test) for fold in range(FOLDS)]

    assert sum(map(len, tests)) == len(set().union(*tests)) == len(vectors(DATASET.flows))
