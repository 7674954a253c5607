from itertools import islice

from protocol.transport.fair_queue import FairQueue
from protocol.transport.link import Connected
from protocol.transport.mqtt import pauses


def everything(queue):
    return list(iter(lambda: queue.take(0), None))


def test_a_flood_does_not_hold_up_another_sender():
    queue = FairQueue(allowance=100, clock=lambda: 0)
    for _ in range(1000):
        queue.put("loud", b"noise")
    queue.put("quiet", b"news")

    taken = everything(queue)

    assert (taken.index(b"news"), len(taken), queue.turned_away) == (1, 101, 900)


def test_the_allowance_is_for_each_second_and_for_what_waits():
    clock = [0]
    queue = FairQueue(allowance=2, clock=lambda: clock[0])
    for packet in (b"a", b"b"):
        queue.put("topic", packet)
    clock[0] = 1
    queue.put("topic", b"too many wait")
    assert everything(queue) == [b"a", b"b"]

    for packet in (b"c", b"d", b"too fast"):
        queue.put("topic", packet)
        assert queue.take(0) == (None if packet == b"too fast" else packet)


def test_reconnections_back_off_and_no_two_devices_keep_step():
    first, second = (list(islice(pauses(), 9)) for _ in range(2))

    longest = [1, 2, 4, 8, 16, 32, 60, 60, 60]
    assert all(most / 2 <= pause <= most for pause, most in zip(first, longest, strict=True))
    assert set(first).isdisjoint(second)


def test_a_new_connection_is_never_lost_in_a_flood():
    queue = FairQueue(allowance=1)
    queue.put("topic", b"a")
    queue.announce_connection()
    assert isinstance(queue.take(0), Connected)
