"""Trees from a device are untrusted input, and mean the same on every machine that runs them."""

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_sdk.common.learning.trees import LEAST_WORD_ROWS, grow
from protocol.errors import Rejected
from protocol.model.encoder import Flows, Schema
from protocol.model.statistics import Statistics
from protocol.model.trees import LEAVES, Split, Tree, encoder_of, levels, port_columns
from protocol.parsing import unpack

SCHEMA = Schema(["bytes", "dest_port"], ["service"], "label")


def flows_of(numbers, words):
    words = np.array(words, object)[:, None]
    return Flows(np.array(numbers, np.float32), words, np.full(len(words), "", object))


def checked(splits):
    data = msgspec.msgpack.encode({"splits": splits})
    unpack(data, msgspec.msgpack.Decoder(Tree)).check(SCHEMA)


def chain(tests):
    last = len(tests) - 1
    return [[0, test, ~n, n + 1 if n < last else ~(n + 1)] for n, test in enumerate(tests)]


@pytest.mark.parametrize(
    "splits",
    [
        [[0, 5, 0, -1]],  # a loop
        [[0, 5, 1, -1], [0, 5, 0, -2]],
        [[0, 5, 1, -1]],  # a split that is not there
        [[0, 5, -1, -1]],  # one leaf twice
        [[0, 5, -1, -9]],
        [[2, 5, -1, -2]],  # columns that the fleet lacks
        [[1, "dns", -1, -2]],
        [[-1, 5, -1, -2]],
        [[0, 0.5, -1, -2]],  # off the grid
        [[0, 2**40, -1, -2]],
        [[0, "x" * 65, -1, -2]],
        chain(list(range(LEAVES))),
        chain([f"word {n}" for n in range(33)]),
    ],
)
def test_a_tree_past_the_limits_is_rejected(splits):
    with pytest.raises(Rejected):
        checked(splits)


def test_the_largest_tree_is_taken():
    splits = [Split(*each) for each in chain([*range(LEAVES - 33), *map(str, range(32))])]
    checked(splits)
    leaves = encoder_of(SCHEMA, [Tree(splits)]).encode(flows_of([[1e30, 0]], ["31"]))
    assert leaves.tolist() == [[LEAVES - 33]]


@given(st.integers(-(10**9), 10**12), st.sampled_from([1e-6, 1e-3, 1, 1e12]), st.integers(0, 1))
def test_the_encoder_cuts_where_the_grid_does(whole, scale, column):
    row = flows_of([[whole * scale, abs(whole) % 65536]], [""])
    level = int(levels(row.numbers, port_columns(SCHEMA))[0, column])
    stumps = [Tree([Split(column, cut, ~0, ~1)]) for cut in (level - 1, level)]

    assert (encoder_of(SCHEMA, stumps).encode(row) % LEAVES).tolist() == [[1, 0]]


def test_a_tree_tells_classes_apart_by_port_and_keeps_rare_words_to_itself():
    random, rare = np.random.default_rng(1), LEAST_WORD_ROWS - 1
    web, mail, secret = (
        flows_of(np.c_[random.lognormal(6, 1, rows), np.full(rows, port)], [word] * rows)
        for rows, port, word in ((200, 443, "tls"), (200, 445, "tls"), (rare, 443, "alice.example"))
    )

    grown = grow(SCHEMA, [web, mail, secret], count=4, seed=1)

    encoder = encoder_of(SCHEMA, grown)
    for tree in grown:
        tree.check(SCHEMA)
    assert set(encoder.encode(web).ravel()).isdisjoint(encoder.encode(mail).ravel())
    assert b"alice" not in msgspec.msgpack.encode(grown)
    assert grow(SCHEMA, [web, mail, secret], count=2, seed=1) == grown[:2]


@pytest.mark.parametrize("rows", [1, 2, 50])
def test_a_site_with_one_class_grows_a_tree_around_it(rows):
    site = flows_of(np.c_[np.linspace(100, 110, rows), np.full(rows, 53)], ["dns"] * rows)

    encoder = encoder_of(SCHEMA, grow(SCHEMA, [site], count=32, seed=1))

    stranger = encoder.encode(flows_of([[1e6, 40_000]], ["dns"]))
    assert not np.isin(stranger, encoder.encode(site)).all()


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 30), st.integers(-3, 3)), max_size=20), max_size=6)
)
def test_a_total_of_statistics_is_the_sum_of_their_cells(parts):
    def statistics(pairs):
        return Statistics.gathered(np.ones(1, int), *np.array(pairs, int).reshape(-1, 2).T)

    total = Statistics.total(statistics([]), map(statistics, parts))

    expected = statistics([pair for part in parts for pair in part])
    assert total.cells.tolist() == expected.cells[expected.counts != 0].tolist()
    assert total.counts.tolist() == expected.counts[expected.counts != 0].tolist()
    assert total.rows.tolist() == [1 + len(parts)]
