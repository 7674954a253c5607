"""The data behind the test fleet."""

import os

import pytest

from coordinator.demo.datasets import split, synthetic_dataset
from coordinator.operations.executor import Executor
from coordinator.operations.setup import AddToken, RevokeToken
from coordinator.store.changes import Author
from coordinator.store.records import Recipe
from protocol.model.encoder import Flows

DATASET = synthetic_dataset(5000, seed=1)
SPLIT = split(DATASET, devices=4, seed=1, skew=2.0)
# The test fleet's own rows: enough for the utility check to tell a good removal from a bad one.
OWN_ROWS = Flows.concatenate([SPLIT.coordinator, synthetic_dataset(4000, seed=100).flows])
RECIPE = Recipe(warm_start_steps=200, rounds=3, local_steps=30, roll_call_seconds=2.0)


def require(present, what):
    """Skip on a user's machine, but never in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def new_token(folder, name, role, *groups):
    return Executor.open(folder, Author.owner("shell")).run(AddToken(name, role, list(groups)))


def end_token(folder, name):
    Executor.open(folder, Author.owner("shell")).run(RevokeToken(name))
