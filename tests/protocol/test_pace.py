import pytest

from protocol.transport.pace import Pace
from protocol.transport.session import Unacknowledged


def burst(pace, packets):
    """When each would leave."""
    return [pace.take_turn() for _ in range(packets)]


def test_nothing_waits_where_no_limit_is_known():
    assert set(burst(Pace(clock=lambda: 0), 1000)) == {0}


def test_a_seconds_packets_and_those_under_way_together_keep_to_the_limit():
    pace = Pace(100, clock=lambda: 0)
    assert burst(pace, 76)[-1] == pytest.approx(1)
    assert pace.window == 20


def test_each_overrun_halves_the_pace_which_is_forgotten_after_a_day():
    clock, limits = [0], []
    pace = Pace(clock=lambda: clock[0])
    for _ in range(7):
        clock[0] += 1000
        burst(pace, 300)
        pace.review(overran=True)
        limits.append(pace.limit)
    assert limits == [100, 50, 25, 12, 6, 6, 6]

    clock[0] += 24 * 3600
    assert pace.limit is None


@pytest.mark.parametrize(("packets", "overran"), [(300, False), (3, True)])
def test_it_slows_down_only_if_haste_may_have_lost_packets(packets, overran):
    pace = Pace(clock=lambda: 0)
    burst(pace, packets)
    assert (pace.review(overran=overran), pace.limit) == (False, None)


def test_an_acknowledgement_may_overtake_the_note_of_its_packet():
    packets = Unacknowledged()
    packets.acknowledge(7)
    packets.add(7)
    assert (packets.oldest, packets.await_room(1, timeout=0)) == (None, True)

    packets.add(7)
    assert (packets.oldest, packets.await_room(1, timeout=0)) == (2, False)
