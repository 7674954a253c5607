import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from protocol.errors import Rejected
from protocol.model.tensors import BLOCK, Tensor

CODECS = ["float32", "float16", "int8"]


@st.composite
def vectors(draw):
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    size, scale = draw(st.integers(0, 3 * BLOCK + 1)), 10.0 ** draw(st.integers(-6, 3))
    return (scale * random.standard_normal(size)).astype(np.float32)


def round_trip(values, codec):
    return Tensor.encode(values, codec).decode(len(values))


@given(vectors())
def test_float32_is_exact(values):
    assert round_trip(values, "float32").tobytes() == values.tobytes()


@given(vectors())
def test_float16_is_within_half_a_unit_in_the_last_place(values):
    np.testing.assert_allclose(round_trip(values, "float16"), values, rtol=2**-11, atol=2**-25)


@given(vectors())
def test_int8_is_within_half_a_level_of_each_blocks_peak(values):
    errors = np.abs(round_trip(values, "int8") - values)
    for start in range(0, len(values), BLOCK):
        peak = np.abs(values[start : start + BLOCK]).max()
        assert errors[start : start + BLOCK].max() <= peak / 253 + 2**-24


@pytest.mark.parametrize(
    ("codec", "written"),
    [("float32", "0000803f000000c0"), ("float16", "003c00c0"), ("int8", "00404081")],
)
def test_the_wire_layout_is_pinned(codec, written):
    assert Tensor.encode(np.array([1, -2], np.float32), codec).data.hex() == written


@pytest.mark.parametrize("codec", CODECS)
def test_zeros_stay_zeros(codec):
    assert not round_trip(np.zeros(300, np.float32), codec).any()


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("size", [0, 255, 257])
def test_the_wrong_size_is_malformed(codec, size):
    with pytest.raises(Rejected, match="malformed"):
        Tensor.encode(np.ones(256, np.float32), codec).decode(size)


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_is_rejected(codec, value):
    with pytest.raises(Rejected, match="non-finite"):
        round_trip(np.array([1, value], np.float32), codec)


@pytest.mark.parametrize("codec", ["float16", "int8"])
def test_an_overflow_is_rejected_and_not_clipped(codec):
    with pytest.raises(Rejected, match="non-finite"):
        round_trip(np.array([1, 1e6], np.float32), codec)
