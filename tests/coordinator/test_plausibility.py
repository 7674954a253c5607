"""Statistics that rows produced pass, and each kind that no rows could produce is rejected."""

import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from coordinator.models.forest.collecting import check_plausible
from protocol.errors import Rejected
from protocol.model.statistics import Statistics

TREES, LEAVES = 3, 6
rows = st.lists(
    st.tuples(st.integers(0, 1), st.integers(2, 3), st.integers(4, 5), st.integers(1, 10**6))
).map(lambda found: np.array(found[:20], np.int64).reshape(-1, 4))


def counted(*classes):
    return Statistics.count(([(each[:, :3], each[:, 3])] for each in classes), LEAVES)


def of_table(table, count):
    cells = np.flatnonzero(table)
    return Statistics(np.array([count]), cells, table.ravel()[cells])


def table_of(*leaves):
    features = np.eye(LEAVES, dtype=int)[np.array(leaves)].sum(axis=1)
    return np.triu(features.T @ features)


@given(rows, rows, rows)
def test_real_rows_pass_and_their_statistics_add_and_subtract_exactly(first, second, third):
    whole, part = counted(np.concatenate([first, second]), third), counted(first, third[:0])

    check_plausible(whole, TREES, LEAVES)
    assert (whole - part).pack().unpack().pack().digest() == counted(second, third).pack().digest()


def changed(cell, by):
    table = table_of([0, 2, 4], [1, 3, 5])
    table[cell] += by
    return of_table(table, 2)


def contradictory():
    """The first tree agrees with both others, which always disagree. Every sum is right."""
    table = table_of([0, 2, 4], [1, 3, 5])
    table[2:4, 4:6] = [[0, 1], [1, 0]]
    return of_table(table, 2)


@pytest.mark.parametrize(
    ("statistics", "cause"),
    [
        (changed((0, 3), -1), "negative"),
        (changed((2, 0), 1), "asymmetric"),
        (changed((0, 2), 1), "inconsistent"),
        (changed((0, 1), 1), "inconsistent"),
        (of_table(table_of([0, 2, 4]), 2), "inconsistent"),
        (of_table(np.zeros((6, 6), int), 1), "inconsistent"),
        (contradictory(), "no sum of squares"),
        (Statistics(np.array([1]), np.array([36]), np.array([1])), "out of order or range"),
        (Statistics(np.array([1]), np.array([7, 7]), np.array([1, 1])), "out of order or range"),
    ],
)
def test_impossible_statistics_are_rejected(statistics, cause):
    with pytest.raises(Rejected, match=cause):
        check_plausible(statistics, TREES, LEAVES)


@pytest.mark.parametrize("gaps", [b"junk", zlib.compress(bytes(10**7))], ids=["junk", "too long"])
def test_a_sheet_that_does_not_unpack_to_its_size_is_rejected(gaps):
    with pytest.raises(Rejected, match="malformed"):
        replace(changed((0, 0), 0).pack(), gaps=gaps).unpack()
