"""Typed decoding of bytes that someone else wrote."""

from typing import TypeVar

import msgspec

from protocol.errors import Rejected

T = TypeVar("T")

# msgspec raises the last two for deep nesting and for broken UTF-8.
_UNREADABLE = (msgspec.DecodeError, RecursionError, UnicodeDecodeError)


def unpack(data: bytes | msgspec.Raw, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    try:
        return decoder.decode(data)
    except _UNREADABLE as error:
        raise Rejected("malformed", str(error)) from error


def from_json(data: bytes, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except _UNREADABLE as error:
        raise Rejected("malformed", str(error)) from error
