from itertools import islice

from protocol.transport.link import Connected
from protocol.transport.mailroom import Mailroom
from protocol.transport.mqtt import pauses


def everything(mailroom):
    return list(iter(lambda: mailroom.take(0), None))


def test_a_flood_does_not_hold_up_another_sender():
    mailroom = Mailroom(allowance=100, clock=lambda: 0)
    for _ in range(1000):
        mailroom.put("loud", b"noise")
    mailroom.put("quiet", b"news")

    taken = everything(mailroom)

    assert (taken.index(b"news"), len(taken), mailroom.turned_away) == (1, 101, 900)


def test_the_allowance_is_for_each_second_and_for_what_waits():
    clock = [0]
    mailroom = Mailroom(allowance=2, clock=lambda: clock[0])
    for packet in (b"a", b"b"):
        mailroom.put("topic", packet)
    clock[0] = 1
    mailroom.put("topic", b"too many wait")
    assert everything(mailroom) == [b"a", b"b"]

    for packet in (b"c", b"d", b"too fast"):
        mailroom.put("topic", packet)
        assert mailroom.take(0) == (None if packet == b"too fast" else packet)


def test_reconnections_back_off_and_no_two_devices_keep_step():
    first, second = (list(islice(pauses(), 9)) for _ in range(2))

    longest = [1, 2, 4, 8, 16, 32, 60, 60, 60]
    assert all(most / 2 <= pause <= most for pause, most in zip(first, longest, strict=True))
    assert set(first).isdisjoint(second)


def test_a_new_connection_is_never_lost_in_a_flood():
    mailroom = Mailroom(allowance=1)
    mailroom.put("topic", b"a")
    mailroom.announce_connection()
    assert isinstance(mailroom.take(0), Connected)
