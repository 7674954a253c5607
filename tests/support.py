"""The data behind the test fleet."""

import os

import pytest

from coordinator.demo.splits import split
from coordinator.demo.synthetic import synthetic_dataset
from coordinator.state.records import Recipe

DATASET = synthetic_dataset(5000, seed=1)
SPLIT = split(DATASET, devices=4, seed=1, skew=2.0)
RECIPE = Recipe(warm_start_steps=200, rounds=3, local_steps=30, roll_call_seconds=2.0)


def require(present, what):
    """Skip on a user's machine, but never in CI."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
