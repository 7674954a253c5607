"""Flat vectors on the wire, as float32, float16 or block-scaled int8."""

from typing import Literal

import numpy as np
from msgspec import Struct

from protocol.arrays import Floats
from protocol.errors import Rejected

Codec = Literal["float32", "float16", "int8"]

BLOCK = 256
_FLOATS = {"float32": "<f4", "float16": "<f2"}


class Tensor(Struct, frozen=True, array_like=True):
    codec: Codec
    data: bytes

    @classmethod
    def encode(cls, values: Floats, codec: Codec) -> "Tensor":
        # An overflow becomes infinite here, and the receiver rejects it.
        with np.errstate(over="ignore", invalid="ignore"):
            if codec == "int8":
                return cls(codec, _quantise(values.ravel()))
            return cls(codec, values.astype(_FLOATS[codec]).tobytes())

    def decode(self, size: int) -> Floats:
        """The values, provided that there are `size` of them and all are finite."""
        if len(self.data) != _encoded_size(size, self.codec):
            raise Rejected("malformed", f"expected {size} values")
        with np.errstate(invalid="ignore"):
            if self.codec == "int8":
                values = _dequantise(self.data, size)
            else:
                values = np.frombuffer(self.data, _FLOATS[self.codec]).astype(np.float32)
        if not np.isfinite(values).all():
            raise Rejected("non-finite")
        return values


def _blocks(size: int) -> int:
    return -(-size // BLOCK)


def _encoded_size(size: int, codec: Codec) -> int:
    return size + 2 * _blocks(size) if codec == "int8" else size * np.dtype(_FLOATS[codec]).itemsize


def _quantise(values: Floats) -> bytes:
    blocks = np.zeros((_blocks(values.size), BLOCK), np.promote_types(values.dtype, np.float32))
    blocks.ravel()[: values.size] = values
    # The peak is sent, not peak / 127, which would underflow float16 for small updates.
    peaks = np.abs(blocks).max(axis=1).astype("<f2")
    divisor = np.where(peaks > 0, peaks, 1).astype(np.float32)[:, None]
    blocks /= divisor  # in place, since fresh memory costs more than the arithmetic
    blocks *= 127
    levels = np.rint(blocks, out=blocks).clip(-127, 127, out=blocks).astype(np.int8)
    return bytes(peaks.tobytes() + levels.ravel()[: values.size].tobytes())


def _dequantise(data: bytes, size: int) -> Floats:
    peaks = np.frombuffer(data, "<f2", _blocks(size)).astype(np.float32)
    values = np.repeat(peaks / np.float32(127), BLOCK)[:size]
    values *= np.frombuffer(data, np.int8, offset=2 * _blocks(size))
    return values
