"""The wire is plain msgpack: the reference package reads and writes every kind of message."""

from datetime import datetime, timezone
from typing import get_args

import msgpack
import msgspec
import pytest
from msgspec import inspect

from protocol.receipts.commitment import Commitment, Opening
from protocol.wire import steps
from protocol.wire.messages import Chunk, Message, Want

PACKET = Message | Chunk | Want
# No union lists the replies, so every struct beside the steps counts as one.
REPLIES = [Commitment, Opening] + [
    kind
    for kind in vars(steps).values()
    if isinstance(kind, msgspec.StructMeta)
    and kind.__module__ == steps.__name__
    and not kind.__struct_config__.tag
]
KINDS = {kind: union for union in (PACKET, steps.Step) for kind in get_args(union)}
KINDS |= {kind: kind for kind in REPLIES}

# For a struct whose own checks refuse what `sample` makes up: the struct, and its plain form.
SAMPLES = {}


def sample(kind, default=None):
    """Plain data of this type. No field is at its default, since that may be left out."""
    match kind:
        case inspect.StructType() if kind.cls in SAMPLES:
            return SAMPLES[kind.cls]
        case inspect.StructType():
            fields = {kind.tag_field: kind.tag} if kind.tag else {}
            fields |= {each.encode_name: sample(each.type, each.default) for each in kind.fields}
            return list(fields.values()) if kind.array_like else fields
        case inspect.UnionType():
            return sample(next(t for t in kind.types if not isinstance(t, inspect.NoneType)))
        case inspect.ListType() | inspect.VarTupleType():
            return [sample(kind.item_type)] * (kind.min_length or 1)
        case inspect.TupleType():
            return [sample(each) for each in kind.item_types]
        case inspect.NamedTupleType():
            return [sample(each.type) for each in kind.fields]
        case inspect.DictType():
            return {sample(kind.key_type): sample(kind.value_type)}
        case inspect.LiteralType():
            return next(value for value in kind.values if value != default)
        case inspect.BytesType():
            return b"\xc1" * (kind.min_length or 1)
        case inspect.StrType():
            return "é" * (kind.min_length or 1)
        case inspect.BoolType():
            return default is not True
        case inspect.IntType():
            return (kind.lt or 2**33) - 1 if kind.le is None else kind.le
        case inspect.FloatType():
            return 0.123
        case inspect.DateTimeType():
            return datetime(2026, 1, 1, tzinfo=timezone.utc)
        case inspect.RawType():
            return {"t": "survey", "withdrawal": "w"}
    pytest.fail(f"no sample of {kind}; give `sample` in this file a case for it")


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_the_msgpack_package_writes_and_reads(kind):
    plain = sample(inspect.type_info(kind))
    try:
        message = msgspec.msgpack.decode(msgpack.packb(plain, datetime=True), type=KINDS[kind])
    except msgspec.ValidationError as error:
        pytest.fail(f"{kind.__name__} needs a valid sample in `SAMPLES` in this file: {error}")

    assert type(message) is kind
    assert msgpack.unpackb(msgspec.msgpack.encode(message), timestamp=3) == plain
