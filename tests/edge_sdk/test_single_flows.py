"""The short cuts for one flow give what the paths for many give, and lose nothing."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from coordinator.models.forest import trees
from coordinator.store.own_rows import OwnRows
from edge_sdk import Device
from edge_sdk.common.learning import inference
from edge_sdk.common.learning.runtime import Votes
from edge_sdk.common.readers.plain import PlainReader
from edge_sdk.common.readers.sources import read
from edge_sdk.detection import remembering
from protocol.model.encoder import Encoder, Flows, Quantiles, Schema, Vocabulary
from protocol.model.manifest import Unreleased
from tests.coordinator.probes import small_forests
from tests.places import HOST, holds_address, placed, records
from tests.support import DATASET, SPLIT

SCHEMA = Schema(["Bytes", "dst_port"], ["proto"], "label")
FLOWS = SPLIT.test[:100]
FLOATS = st.floats(width=32, allow_nan=False, allow_infinity=False)
CELLS = st.one_of(
    st.floats(),
    st.integers(-(2**70), 2**70),
    st.sampled_from([None, True, -0.0, "80", " 1e3", "-", "0x10", "TCP ", np.float64(2), 10**400]),
)


def one_by_one(work, rows):
    return np.concatenate([work(rows[place : place + 1]) for place in range(len(rows))])


@given(st.lists(FLOATS, min_size=1, max_size=6).map(sorted), st.lists(FLOATS, min_size=2))
def test_a_number_is_scaled_as_numpy_scales_it(knots, numbers):
    levels = np.linspace(-1, 1, len(knots), dtype="<f4")
    scale = Quantiles(np.array(knots, "<f4").tobytes(), levels.tobytes())
    encoder = Encoder(SCHEMA, [scale], [Vocabulary(["tcp", "udp"], 3), Vocabulary(["udp"], 1)])
    values = np.array([*numbers, *knots], np.float32)[:, None]
    words = np.resize(np.array(["udp", "udp", "tcp", "icmp", ""], object), (len(values), 2))
    flows = Flows(values, words, words[:, 0])

    # A processor that fuses numpy's product and sum may round the last bit otherwise.
    np.testing.assert_allclose(one_by_one(encoder.encode, flows), encoder.encode(flows), atol=2e-7)


def test_a_forest_gives_the_same_leaves_and_votes():
    own = OwnRows.of(SPLIT.coordinator[:300], DATASET.classes.names)
    with small_forests():
        encoder = trees.first_draft(DATASET.schema, own, DATASET.classes, "own/0").encoder
    leaves = encoder.encode(FLOWS)
    weights = np.random.default_rng(0).normal(size=encoder.leaves * 3).astype(np.float32)

    def votes(rows):
        return Votes(3).logits(weights, rows)

    assert np.array_equal(one_by_one(encoder.encode, FLOWS), leaves)
    assert np.array_equal(one_by_one(votes, leaves), votes(leaves))


@pytest.mark.parametrize("threshold", [None, 0.05, 0.95])
@pytest.mark.parametrize("masked", [[], [0], [2]])
def test_a_network_gives_the_same_answers(device, threshold, masked):
    model = device._model()
    changed = replace(model.description, threshold=threshold, classes=model.classes.masking(masked))
    model, inputs = Unreleased(changed, model.parts), model.encoder.encode(FLOWS)

    alone = one_by_one(lambda rows: inference.answers_to(model, rows), inputs)

    np.testing.assert_allclose(alone, inference.answers_to(model, inputs), atol=1e-4)


@given(
    st.fixed_dictionaries(
        {"bytes ": CELLS, "DST_PORT": CELLS, "proto": CELLS},
        optional=dict.fromkeys(["Bytes", "time", "Src_IP", "dest_port", "sport", 7], CELLS),
    )
)
def test_a_plain_record_is_read_as_any_other(record):
    if quick := PlainReader(SCHEMA).batch(record):
        (usual,) = read(record, SCHEMA)
        assert quick.flows.numbers.tobytes() == usual.flows.numbers.tobytes()
        assert quick.flows.words.tolist() == usual.flows.words.tolist()
        assert (quick.lines, quick.origins) == (usual.lines, usual.origins)


def test_ordinary_records_take_the_short_cut():
    assert len(PlainReader(DATASET.schema).batch(records(placed(FLOWS, HOST))).flows) == len(FLOWS)


def test_a_flow_can_be_labelled_after_the_program_that_scored_it_has_ended(folder):
    program = (
        "import sys, edge_sdk; "
        f"print(edge_sdk.Device(sys.argv[1]).score({records(FLOWS[:1])[0]!r})[0].id)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, folder], text=True)

    assert Device(folder).label([printed.strip()], "Scan") == 1


def test_flows_that_wait_to_be_written_do_not_outlast_a_wipe(device, folder, monkeypatch):
    monkeypatch.setattr(remembering, "_DELAY", 60)
    record = records(placed(FLOWS[:1], HOST))
    device.score(record)

    Device(folder)._store.scrub()
    remembering.flush_all()
    assert not holds_address(folder)

    device.score(record)
    remembering.flush_all()
    assert holds_address(folder)
