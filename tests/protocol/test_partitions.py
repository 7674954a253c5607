"""Fixed trees mean the same on every machine, and statistics survive their packing."""

import math
import zlib

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from coordinator.models.forest import trees
from protocol.model.encoder import Encoder, Flows, Forest, Schema
from protocol.model.statistics import Statistics

SCHEMA = Schema(["bytes", "dest_port", "duration"], ["protocol", "service"], "label")
TREES = trees.draw(SCHEMA)
ENCODER = Encoder(SCHEMA, [], [], forest=Forest(0, 128, b"", TREES))
numbers = st.floats(width=32, allow_nan=False, allow_infinity=False) | st.integers(0, 70_000)
rows = st.tuples(st.tuples(numbers, numbers, numbers), st.tuples(st.text(), st.text()))


def leaf_as_the_protocol_says(tree, values, words):
    key = sum(
        zlib.crc32(w.encode()) * factor for w, factor in zip(words, tree.word_factors, strict=True)
    )
    for cut in tree.cuts:
        value = values[cut.column]
        level = round(math.copysign(min(8 * math.log2(1 + abs(value) / 1e-3), 1000), value))
        port = round(min(max(value, -(2**16)), 2**16))
        key += ((level + cut.offset) // cut.width if cut.width else port) * cut.factor
    key %= 2**64
    return ((key ^ key >> 32) * 0x9E3779B97F4A7C15 % 2**64 >> 32) * 128 >> 32


@given(st.lists(rows, min_size=1, max_size=4))
def test_leaves_are_those_of_plain_arithmetic(some):
    values, words = zip(*some, strict=True)
    flows = Flows(np.array(values, np.float32), np.array(words, object), np.full(len(some), ""))

    assert ENCODER.encode(flows).tolist() == [
        [128 * n + leaf_as_the_protocol_says(tree, *row) for n, tree in enumerate(TREES)]
        for row in some
    ]


def test_every_column_is_used_alike_and_a_port_is_exact_in_half_of_its_trees():
    cuts = [cut for tree in TREES for cut in tree.cuts]
    of_the_port = [cut.width for cut in cuts if cut.column == 1]

    assert np.ptp(np.bincount([cut.column for cut in cuts])) <= 1
    assert sum(not cut.width for cut in cuts) == of_the_port.count(0) == -(-len(of_the_port) // 2)


def test_counts_of_the_last_of_1024_classes_survive_their_packing():
    cells, counts = np.array([5, 1024 * 5632**2 - 1]), np.array([-7, 10**8])

    unpacked = Statistics(np.zeros(1024, int), cells, counts).pack().unpack()

    assert (unpacked.cells.tolist(), unpacked.counts.tolist()) == (cells.tolist(), counts.tolist())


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
