"""Rows from a NumPy `.npz` file: `x`, and for labels `y`, which may index `classes`."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.npyio import NpzFile

from edge_sdk.common.readers.flows import BATCH_ROWS, Batch
from edge_sdk.common.readers.tables.cells import MAX_WORD, finite
from edge_sdk.common.storage.files import StrPath, unreadable
from protocol.errors import InvalidInput
from protocol.model.encoder import Flows, Schema, Texts

MAX_UNPACKED = 2**32
MAX_VALUES = 2**20  # in one row
_BATCH_VALUES = 2**22
_SPARE_LABEL_BYTES = 2**24  # for the names of classes, and for padding


def is_array_file(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".npz"


@dataclass(frozen=True)
class Arrays:
    name: str
    values: np.ndarray
    labels: Texts

    @classmethod
    def load(cls, path: StrPath, *, labelled: bool, part: str = "train") -> "Arrays":
        """`x_train` and `y_train`, or another `part`, stand in for `x` and `y`."""
        try:
            with open(path, "rb") as file, NpzFile(file, allow_pickle=False) as archive:
                if sum(entry.file_size for entry in zipfile.ZipFile(file).filelist) > MAX_UNPACKED:
                    raise InvalidInput(f"{path} unpacks to over {MAX_UNPACKED >> 30} GiB; split it")
                values = _values(path, _array(path, archive, "x", part))
                blank = np.full(len(values), "", object)
                labels = _labels(path, archive, part, len(values)) if labelled else blank
        except OSError as error:
            raise unreadable(path, error) from error
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
            raise InvalidInput(
                f"{path} is not a plain .npz file ({error}); "
                "write numbers and text with numpy.savez, and no pickled objects"
            ) from error
        return cls(str(path), values, labels)

    @property
    def shape(self) -> list[int]:
        return list(self.values.shape[1:])

    def batches(self) -> Iterator[Batch]:
        size = min(BATCH_ROWS, _BATCH_VALUES // math.prod(self.shape))
        for start in range(0, len(self.values), size):
            rows = slice(start, start + size)
            labels = self.labels[rows]
            numbers = finite(self.values[rows].reshape(len(labels), -1).astype(np.float64))
            flows = Flows(numbers, np.empty((len(labels), 0), object), labels)
            yield Batch(self.name, flows, list(range(start + 1, start + len(labels) + 1)))


def read_arrays(path: StrPath, schema: Schema, *, labelled: bool) -> Iterator[Batch]:
    arrays = Arrays.load(path, labelled=labelled)
    found = tuple(arrays.shape), number_kind(arrays.values)
    if found != (tuple(schema.shape), schema.kind):
        raise InvalidInput(
            f"{path} holds {found[1]} rows of shape {found[0]}, and the fleet takes "
            f"{schema.kind} rows of shape {tuple(schema.shape)}; convert them"
        )
    return arrays.batches()


def number_kind(values: np.ndarray) -> str:
    """Pixels as bytes and as fractions have one shape, and must not be mixed."""
    return "floating-point" if values.dtype.kind == "f" else "integer"


def _values(path: StrPath, values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "biuf":
        raise InvalidInput(f"x in {path} holds {values.dtype}; it needs real numbers")
    if values.ndim < 2 or not 0 < math.prod(values.shape[1:]) <= MAX_VALUES:
        raise InvalidInput(
            f"x in {path} has shape {values.shape}; "
            f"it needs rows on its first axis, each of 1 to {MAX_VALUES:,} values"
        )
    return values


def _labels(path: StrPath, archive: NpzFile, part: str, rows: int) -> Texts:
    labels = _label_array(path, archive, "y", part, rows)
    if labels.shape not in ((rows,), (rows, 1)) or labels.dtype.kind not in "iuSU":
        raise InvalidInput(
            f"y in {path} holds {labels.dtype} of shape {labels.shape}; "
            f"it needs one whole number or name for each of the {rows:,} rows"
        )
    # Each name is held once, since an array of text pads every row to the longest.
    used, places = np.unique(labels.ravel(), return_inverse=True)
    if labels.dtype.kind in "iu" and "classes" in archive:
        names = _label_array(path, archive, "classes", part, rows=0).ravel()
        if names.dtype.kind == "V":
            raise InvalidInput(f"classes in {path} holds records; it needs a name for each class")
        if ((used < 0) | (used >= len(names))).any():
            raise InvalidInput(f"y in {path} points outside its {len(names)} classes; count from 0")
        used = names[used]
    texts = np.strings.strip(used.astype(str))
    if (np.strings.str_len(texts) > MAX_WORD).any():
        raise InvalidInput(f"{path} has a class name of over {MAX_WORD} characters; shorten it")
    return np.asarray(texts.astype(object)[places])


def _label_array(path: StrPath, archive: NpzFile, name: str, part: str, rows: int) -> np.ndarray:
    """Refused before it is unpacked, if no labels for that many rows can be so large."""
    most = _SPARE_LABEL_BYTES + rows * np.dtype((str, MAX_WORD)).itemsize
    key = name if name in archive else f"{name}_{part}"
    entries = archive.zip.filelist if archive.zip else []
    if any(e.filename.removesuffix(".npy") == key and e.file_size > most for e in entries):
        raise InvalidInput(
            f"{key} in {path} unpacks to over {most >> 20:,} MiB; "
            f"give one label for each row, and class names of at most {MAX_WORD} characters"
        )
    return _array(path, archive, name, part)


def _array(path: StrPath, archive: NpzFile, name: str, part: str) -> np.ndarray:
    for key in (name, f"{name}_{part}"):
        if key in archive:
            return np.asarray(archive[key])
    raise InvalidInput(f"{path} has no array {name!r}, only {archive.files[:8]}; rename it")
