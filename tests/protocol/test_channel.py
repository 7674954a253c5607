import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from protocol.crypto.keys import Identity, Signed, sha256
from protocol.errors import Rejected
from protocol.model.tensors import Tensor
from protocol.parsing import unpack
from protocol.transport.link import MAX_PACKET
from protocol.transport.memory import Faults, MemoryBroker
from protocol.wire.channel import Backoff, Channel, Received
from protocol.wire.chunks import CHUNK_SIZE, TRANSFERS_PER_PEER, Inbox, Outbox
from protocol.wire.envelope import EnvelopeCodec
from protocol.wire.messages import Chunk, Deploy, Ping, Poke, Want
from protocol.wire.steps import Step, Train
from protocol.wire.topics import COORDINATOR, Topics

LONGEST = "n" * 63
IDENTITIES = {name: Identity(name.encode()) for name in (COORDINATOR, "a", "b", LONGEST)}
TOPICS = Topics("rescind", "fleet")
pack = msgspec.msgpack.encode


def codec(name, fleet="fleet", identity=None):
    directory = {peer: known.public for peer, known in IDENTITIES.items()}
    return EnvelopeCodec(fleet, name, identity or IDENTITIES[name], directory.get)


def channel(broker, name, **options):
    return Channel(broker.connect(TOPICS.inbox(name)), TOPICS, codec(name), **options)


def from_a(body):
    return codec("a").wrap(COORDINATOR, body)


def altered(place, change):
    envelope = msgspec.msgpack.decode(from_a(pack(Ping())))
    envelope[place] = change(envelope[place])
    return pack(envelope)


def deliver(*packets):
    """The messages and the drops. Afterwards the channel must still take an honest packet."""
    broker = MemoryBroker()
    receiver = channel(broker, COORDINATOR, max_message=10**6)
    for packet in (*packets, from_a(pack(Poke(99)))):
        broker.publish(TOPICS.route("a", COORDINATOR), packet)
    events = [receiver.receive(0) for _ in range(len(packets) + 2)]
    assert events.pop() == Received("a", Poke(99))
    return [event.message for event in events if isinstance(event, Received)], receiver.drops


def large(size, seed=0):
    return Deploy(Signed(b"", b""), [random.Random(seed).randbytes(size)])


def test_an_honest_message_arrives():
    assert deliver(from_a(pack(Poke(1)))) == ([Poke(1)], {})


def test_the_broker_cannot_read_a_body():
    assert b"a secret update" not in from_a(b"a secret update")


def test_an_oversized_packet_is_dropped():
    assert deliver(from_a(bytes(MAX_PACKET))) == ([], {"oversized": 1})


def test_an_oversized_blob_is_dropped_at_its_first_chunk():
    chunk = Chunk(bytes(32), 10**6 + 1, 0, bytes(CHUNK_SIZE))
    assert deliver(from_a(pack(chunk))) == ([], {"oversized": 1})


@pytest.mark.parametrize(
    "packet",
    [b"", b"\xc1", b"{}", b"\xdd\xff\xff\xff\xff", b"\x94\x01\xa1\xff\xc4\x00\xc4\x00"],
    ids=["empty", "reserved byte", "JSON", "endless array", "broken UTF-8"],
)
def test_a_malformed_envelope_is_dropped(packet):
    assert deliver(packet) == ([], {"malformed": 1})


@pytest.mark.parametrize(
    "body",
    [{"t": "unheard of"}, {"t": "poke"}, {"t": "hello", "revision": -1, "counts": []}, [1], None],
)
def test_a_signed_but_malformed_body_is_dropped(body):
    assert deliver(from_a(pack(body))) == ([], {"malformed": 1})


def test_deep_nesting_is_dropped():
    nest = b"\x91" * 90_000 + b"\x00"
    in_envelope = b"\x95" + from_a(pack(Ping()))[1:] + nest
    in_body = from_a(b"\x82" + pack("t") + pack("ping") + pack("new") + nest)
    assert deliver(in_envelope, in_body) == ([], {"malformed": 2})


@given(st.binary(max_size=200))
def test_any_noise_is_counted_and_dropped(noise):
    messages, drops = deliver(noise, from_a(noise))
    assert (messages, drops.total()) == ([], 2)


def test_another_envelope_version_is_dropped():
    assert deliver(altered(0, lambda _: 2)) == ([], {"malformed": 1})


def test_an_unsigned_packet_is_dropped():
    assert deliver(altered(3, lambda _: b"")) == ([], {"bad signature": 1})


def test_a_packet_signed_with_another_key_is_dropped():
    packet = codec("a", identity=IDENTITIES["b"]).wrap(COORDINATOR, pack(Ping()))
    assert deliver(packet) == ([], {"bad signature": 1})


def test_a_changed_body_or_sender_is_dropped():
    packets = altered(2, lambda body: body[::-1]), altered(1, lambda _: "b")
    assert deliver(*packets) == ([], {"bad signature": 2})


def test_an_unknown_sender_is_dropped():
    assert deliver(altered(1, lambda _: "stranger")) == ([], {"unknown sender": 1})


def test_a_packet_of_another_fleet_is_dropped():
    packet = codec("a", fleet="other").wrap(COORDINATOR, pack(Ping()))
    assert deliver(packet) == ([], {"bad signature": 1})


def test_a_packet_for_another_recipient_is_dropped():
    assert deliver(codec("a").wrap("b", pack(Ping()))) == ([], {"bad signature": 1})


def test_a_replayed_packet_is_dropped():
    packet = from_a(pack(Ping()))
    assert deliver(packet, packet) == ([Ping()], {"replayed": 1})


def test_the_same_message_sent_again_is_no_replay():
    assert deliver(from_a(pack(Ping())), from_a(pack(Ping()))) == ([Ping(), Ping()], {})


@pytest.mark.parametrize("rate", [float("nan"), float("inf"), -1.0])
def test_a_rate_that_is_no_finite_positive_number_is_malformed(rate):
    step = pack(Train(Tensor("float32", b""), steps=1, learning_rate=rate, fleet_counts=[]))
    with pytest.raises(Rejected, match=r"malformed.*learning_rate"):
        unpack(step, msgspec.msgpack.Decoder(Step))


def test_unknown_fields_are_ignored_in_body_and_envelope():
    envelope = msgspec.msgpack.decode(from_a(pack({"t": "poke", "task": 1, "new": [{"x": 1}]})))
    assert deliver(pack([*envelope, "new"])) == ([Poke(1)], {})


@pytest.mark.parametrize(
    "chunk",
    [Chunk(bytes(32), 3, 0, b"ab"), Chunk(bytes(32), 3, 1, b""), Chunk(sha256(b"x"), 1, 0, b"y")],
    ids=["short", "past the end", "wrong digest"],
)
def test_a_chunk_that_does_not_fit_is_dropped(chunk):
    assert deliver(from_a(pack(chunk))) == ([], {"malformed": 1})


def test_a_want_for_an_unknown_blob_is_stale():
    assert deliver(from_a(pack(Want(bytes(32), [0])))) == ([], {"stale": 1})


def test_a_blob_is_resent_only_to_its_recipient():
    outbox = Outbox()
    (chunk,) = outbox.split("a", b"blob", now=0)
    assert outbox.resend("a", Want(chunk.digest, [0, 0, 7])) == [chunk]
    with pytest.raises(Rejected, match="stale"):
        outbox.resend("b", Want(chunk.digest, [0]))


def test_unfinished_transfers_are_bounded_and_given_up():
    inbox = Inbox(10**6)
    for number in range(20):
        inbox.add("a", Chunk(bytes([number]) * 32, CHUNK_SIZE + 1, 1, b"x"), now=0)
    assert [want.indices for _, want in inbox.overdue(10)] == [[0]] * TRANSFERS_PER_PEER
    asked = [len(list(inbox.overdue(1000 * time))) for time in range(1, 10)]
    assert asked == [TRANSFERS_PER_PEER] * 7 + [0, 0]


def test_pieces_that_a_slow_link_still_carries_are_not_asked_for():
    inbox = Inbox(10**6)
    inbox.add("a", Chunk(bytes(32), CHUNK_SIZE + 1, 0, bytes(CHUNK_SIZE)), now=0)
    assert not list(inbox.overdue(20))
    assert [want.indices for _, want in inbox.overdue(40)] == [[1]]


@pytest.mark.parametrize("size", [CHUNK_SIZE - 60, CHUNK_SIZE, 3 * CHUNK_SIZE])
def test_packets_keep_to_the_limit_at_any_message_size(size):
    broker = MemoryBroker()
    receiver = channel(broker, COORDINATOR)
    channel(broker, LONGEST).send(COORDINATOR, large(size))
    assert max(len(packet) for packet in list(receiver.link.mail)[1:]) <= MAX_PACKET
    assert Received(LONGEST, large(size)) in [receiver.receive(0) for _ in range(5)]


@settings(max_examples=15)
@given(st.integers(0, 2**32))
def test_a_large_message_survives_loss_repeats_and_reordering(seed):
    broker = MemoryBroker(Faults(drop=0.2, repeat=0.3, reorder=0.5), seed)
    sender, receiver = channel(broker, COORDINATOR), channel(broker, "a")
    sender.link.actor = lambda: sender.receive(0)
    sender.send("a", large(8 * CHUNK_SIZE, seed))
    events = [receiver.receive(1) for _ in range(300)]
    received = [event for event in events if isinstance(event, Received)]
    assert received == [Received(COORDINATOR, large(8 * CHUNK_SIZE, seed))]


def test_backoff_doubles_up_to_its_longest_wait():
    backoff = Backoff(0, first=1, longest=4)
    assert [now for now in range(16) if backoff.due(now)] == [1, 3, 7, 11, 15]
