"""`.npz` files: read as they are usually written, and refused where they could be misread."""

import tracemalloc

import numpy as np
import pytest

from edge_sdk.common.readers import arrays
from protocol.errors import RescindError
from protocol.model.encoder import Flows, Schema

X = np.arange(18, dtype=np.uint8).reshape(3, 2, 3)
NAMES = np.array(["cat", "dog"])
SCHEMA = Schema([], [], "y", [2, 3], "integer")


def read(path):
    return Flows.concatenate([b.flows for b in arrays.read_arrays(path, SCHEMA, labelled=True)])


@pytest.mark.parametrize(
    "content",
    [
        {"x": X, "y": [1, 0, 1], "classes": NAMES},
        {"x": X.astype(">i4"), "y": [[1], [0], [1]], "classes": NAMES},
        {"x": np.asfortranarray(X), "y": [" dog", "cat", "dog"]},
        {"x_train": X, "y_train": [b"dog", b"cat", b"dog"], "x_test": X[:1]},
    ],
)
def test_the_usual_forms_give_the_same_rows(tmp_path, content):
    np.savez_compressed(tmp_path / "rows.npz", **content)

    flows = read(tmp_path / "rows.npz")

    assert flows.numbers.tolist() == X.reshape(3, 6).tolist()
    assert flows.labels.tolist() == ["dog", "cat", "dog"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"x": X.reshape(3, 3, 2)}, r"shape \(3, 2\), and the fleet takes .* \(2, 3\)"),
        ({"x": X / 255}, "holds floating-point rows"),
        ({"x": X * 1j}, "needs real numbers"),
        ({"x": X.astype(str)}, "needs real numbers"),
        ({"x": X.ravel()[:3]}, "rows on its first axis"),
        ({"x": X.astype(object)}, "no pickled objects"),
        ({"classes": NAMES.astype(object)}, "no pickled objects"),
        ({"y": [0, 1]}, "each of the 3 rows"),
        ({"y": np.eye(3, dtype=int)}, "each of the 3 rows"),
        ({"y": [0.5, 1, 0]}, "one whole number or name"),
        ({"y": [0, 1, 2]}, "outside its 2 classes"),
        ({"y": [0, 1, -1]}, "outside its 2 classes"),
    ],
)
def test_a_wrong_array_is_refused_with_its_cause(tmp_path, content, cause):
    np.savez(tmp_path / "rows.npz", **{"x": X, "y": [1, 0, 1], "classes": NAMES} | content)

    with pytest.raises(RescindError, match=cause):
        read(tmp_path / "rows.npz")


def test_a_missing_cut_or_huge_file_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "rows.npz"
    np.savez(path, images=X)
    with pytest.raises(RescindError, match=r"no array 'x', only \['images'"):
        read(path)
    monkeypatch.setattr(arrays, "MAX_UNPACKED", X.nbytes)
    with pytest.raises(RescindError, match="unpacks to over"):
        read(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(RescindError, match=r"not a plain \.npz file"):
        read(path)


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ({"y": np.zeros(4000, int), "classes": ["x" * 20_000]}, "over 256 characters"),
        ({"y": ["x" * 257] * 4000}, "over 256 characters"),
        ({"y": ["x" * 2000] * 4000}, "y in .* unpacks to over"),
        ({"y": np.zeros(4000, int), "classes": ["x" * 5000] * 1000}, "classes in .* unpacks to"),
    ],
)
def test_a_huge_class_name_is_refused_in_little_memory(tmp_path, labels, cause):
    np.savez_compressed(tmp_path / "rows.npz", x=np.zeros((4000, 2, 3), np.uint8), **labels)

    tracemalloc.start()
    try:
        with pytest.raises(RescindError, match=cause):
            read(tmp_path / "rows.npz")
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_wide_rows_come_in_small_batches():
    wide = arrays.Arrays("", np.zeros((5, arrays.MAX_VALUES), bool), np.full(5, "", object))

    assert [batch.lines for batch in wide.batches()] == [[1, 2, 3, 4], [5]]
