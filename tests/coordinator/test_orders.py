"""Groups, and the limits, silences and labels that the operator sends to gateways."""

from contextlib import closing

import pytest

from benchmarks.simulator import Simulator
from coordinator import RescindError
from coordinator.operations.executor import Executor
from coordinator.operations.settings import Acknowledge, AddSilence, Label, RemoveSilence
from coordinator.store.changes import Author
from edge_sdk import Device
from tests.coordinator.probes import holders, operator
from tests.places import HOST, placed
from tests.support import SPLIT


def run(fleet, command):
    result = Executor.open(fleet.store.folder, Author.owner("shell")).run(command)
    fleet.settle()
    return result


def threads(fleet):
    fleet.settle()
    return [device.limits.threads for device in fleet.devices.values()]


def concerns(fleet, kind):
    return [each.subject for each in operator(fleet).status().concerns if each.kind == kind]


def test_a_devices_limit_comes_before_its_groups_and_that_before_the_fleets(forest):
    fleet = operator(forest)
    Device(forest.devices["d3"].folder).limit(threads=9)
    fleet.group("North", "d0", "d1")
    fleet.limit(group="north", threads=3)
    assert threads(forest) == [3, 3, 1, 9]

    fleet.limit(threads=2)
    fleet.limit(devices=["d1"], threads=4)
    assert threads(forest) == [3, 4, 2, 2]
    with pytest.raises(RescindError, match="operator has set threads"):
        Device(forest.devices["d3"].folder).limit(threads=8)

    fleet.group("", "d0")
    fleet.limit(threads=None)
    assert threads(forest) == [1, 4, 1, 9]


def test_an_order_waits_for_an_absent_gateway_and_outlasts_a_restart(forest):
    forest.stop("d1")
    operator(forest).limit(keep_days=30)
    forest.settle()
    (policy,) = operator(forest).orders().policies
    assert (policy.applied, policy.waiting) == (3, ["d1"])

    forest.close()
    with closing(Simulator(forest.folder, seed=2)) as again:
        again.settle()
        assert again.devices["d1"].limits.keep_days == 30
        assert operator(again).orders().policies[0].applied == 4


def test_an_owner_can_refuse_and_change_their_mind(forest):
    owner = Device(forest.devices["d2"].folder)
    operator(forest).limit(threads=3)
    run(forest, AddSilence("10.0.0.9", everyone=True))

    owner.limit(orders=False)
    assert (threads(forest), owner.silences()) == ([3, 3, 1, 3], [])
    assert operator(forest).orders().policies[0].refused == concerns(forest, "refused") == ["d2"]

    run(forest, Acknowledge("refused", ["d2"]))
    assert concerns(forest, "refused") == []
    owner.limit(orders=True)
    assert (threads(forest), len(owner.silences())) == ([3] * 4, 1)


def test_an_ordered_silence_ends_by_order_or_with_its_erased_address(forest):
    owner = Device(forest.devices["d0"].folder)
    forest.add("d0", placed(SPLIT.test, HOST))
    for address in ("10.0.0.9", "10.77.88.99"):
        run(forest, AddSilence(address, devices=["d0"]))
    first, _ = owner.silences()
    with pytest.raises(RescindError, match="operator set that silence"):
        owner.unsilence(first.id)

    run(forest, RemoveSilence(first.id))
    operator(forest).erase(["10.77.88.99"], wait=False)
    forest.settle()

    assert (owner.silences(), operator(forest).orders().policies) == ([], [])
    assert holders(forest, [b"10.77.88.99"]) == []


def test_a_label_for_an_unknown_finding_says_why_it_was_not_applied(forest):
    run(forest, Label("d0", "0123456789ABCDEF", "benign"))

    (label,) = operator(forest).orders().labels
    assert (label.label, "0123456789abcdef" in label.outcome) == ("Benign", True)


@pytest.mark.parametrize(
    ("order", "words"),
    [
        ({"group": "nowhere", "rows": 5}, "no group"),
        ({"devices": ["nobody"], "rows": 5}, "no device"),
        ({"keep_alive": 1}, "from 30 to 1,200"),
        ({"colour": 1}, "no limit 'colour'"),
        ({}, "name a limit"),
    ],
)
def test_a_bad_order_changes_nothing(forest, order, words):
    with pytest.raises(RescindError, match=words):
        operator(forest).limit(**order)
    assert operator(forest).orders().policies == []


def test_a_concern_that_was_acknowledged_stays_away(forest):
    forest.forget(["d0"], compromised=True)
    assert concerns(forest, "unconfirmed") == ["d0"]

    run(forest, Acknowledge("unconfirmed"))
    forest.train()

    assert concerns(forest, "unconfirmed") == []
    assert "unconfirmed/d0" in [each.key for each in operator(forest).status().acknowledged]
