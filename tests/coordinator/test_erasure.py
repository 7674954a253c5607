"""Erase a host or a period across a fleet."""

import shutil
from contextlib import closing
from datetime import date, timedelta
from functools import partial

import numpy as np
import pytest

from coordinator.demo.datasets import synthetic_dataset
from coordinator.store.queries import Count
from edge_sdk import Device, verify
from edge_sdk.store import withdrawing
from edge_sdk.store.folder import DeviceStore
from protocol.errors import InvalidInput, Unmet, WrongState
from protocol.model.encoder import Flows
from protocol.receipts.selector import Found, Selector
from tests.coordinator.probes import exact_fleet, forest_fleet, operator, restored
from tests.places import HOST, START, holds_address, packed, placed, records
from tests.support import SPLIT

OTHER = "198.51.100.7"
# At d0 and d1, a third of the flows are the host's, and some of those have twins.
SITES = [
    Flows.concatenate([placed(rows[:300], HOST, OTHER, OTHER), placed(rows[:30], "192.0.2.1")])
    for rows in SPLIT.devices[:2]
] + [placed(rows[:300], OTHER) for rows in SPLIT.devices[2:]]
OWN = placed(SPLIT.coordinator[:400], OTHER, OTHER, OTHER, HOST)


def not_the_hosts(flows):
    return flows[np.array([source != packed(HOST) for _, source, _ in flows.origins])]


def trained(root, sites=SITES, own=None):
    fleet = forest_fleet(root, sites, own)
    assert fleet.train().state == "published"
    return fleet


@pytest.fixture
def sites(tmp_path, small_trees):
    with closing(trained(tmp_path)) as fleet:
        yield fleet


def erase(fleet, *addresses, **terms):
    number = operator(fleet).erase(addresses, wait=False, **terms).number
    fleet.settle()
    return fleet.store.requests[number]


def totals(fleet):
    return [device.rows.total() for device in fleet.devices.values()]


def page_of(fleet, request, folder):
    operator(fleet).export(request.number, folder)
    return (folder / "certificate.html").read_text()


@pytest.mark.parametrize("own", [None, OWN], ids=["sites alone", "own rows too"])
def test_the_forest_is_then_that_of_a_fleet_that_never_had_the_flows(own, tmp_path, small_trees):
    with (
        closing(trained(tmp_path, SITES, own)) as fleet,
        closing(trained(tmp_path, map(not_the_hosts, SITES), own and not_the_hosts(own))) as clean,
    ):
        assert holds_address(fleet.folder)
        assert fleet.model.digest != clean.model.digest

        request = erase(fleet, HOST)

        assert totals(fleet) == totals(clean) == [230, 230, 300, 300]
        if own:  # the trees that were grown on those went too
            fleet.train(from_scratch=True, hold=True)
            fleet.promote()
        assert fleet.model.digest == clean.model.digest
        assert not holds_address(fleet.folder)
        removal = request.removal
        assert (removal.strength, removal.unconfirmed, request.subjects) == (
            "exact",
            [],
            ["d0", "d1"],
        )
        assert (removal.erased.found, removal.erased.searched) == (Found(300 if own else 200), 4)
        assert len(fleet.store.requests) == 1
        assert operator(fleet).add_rows(records(OWN)).erased == 100


def test_a_period_at_one_site_leaves_the_others_alone(sites):
    request = erase(sites, since=START.date(), until="2024-03-04", devices=["d2"])

    assert totals(sites) == [330, 330, 276, 300]
    assert (request.removal.erased.found, request.removal.unconfirmed) == (Found(24), [])
    assert Device(sites.devices["d3"].folder).add(records(placed(SPLIT.test[:5], OTHER))).rows == 5


def test_a_selector_that_matches_nothing_ends_in_a_receipt_that_says_so(sites, tmp_path):
    digest = sites.model.digest

    request = erase(sites, "192.0.2.200")

    assert (sites.model.digest, request.removal.notes[0]) == (digest, "No flow matched.")
    assert "No such record was found." in page_of(sites, request, tmp_path / "bundle")


def test_past_the_deadline_a_device_that_is_away_loses_its_part_until_it_complies(sites, tmp_path):
    away = sites.store.members["d1"].pseudonym
    sites.stop("d1")

    request = erase(sites, HOST, due=date(2024, 4, 1))

    assert request.removal.erased.outstanding == request.removal.unconfirmed == [away]
    assert not any(away in source for source in sites.store.ledger.lineage)
    assert "One gateway could not search" in page_of(sites, request, tmp_path / "early")
    assert operator(sites).status().due_soon == [1]

    sites.start("d1")
    sites.settle()
    sites.settle()  # the run begins once the sites have taken the final receipt
    assert not holds_address(sites.folder)
    operator(sites).export(1, tmp_path / "late")
    assert verify(tmp_path / "late", sites.folder / "fleet/coordinator.pub").outstanding == []
    assert operator(sites).status().due == {}
    with closing(trained(tmp_path, map(not_the_hosts, SITES))) as clean:
        assert sites.model.digest == clean.model.digest


def test_a_device_that_is_put_back_from_a_copy_erases_again(sites, tmp_path):
    folder = sites.devices["d0"].folder
    shutil.copytree(folder, tmp_path / "copy")
    erase(sites, HOST)
    clean = sites.model.digest
    sites.stop("d0")
    sites.devices["d0"].database.close()
    shutil.rmtree(folder)
    sites.devices["d0"] = DeviceStore(shutil.copytree(tmp_path / "copy", folder))

    sites.start("d0")
    sites.train()

    assert not holds_address(sites.folder)
    assert sites.model.digest == clean


def test_a_device_that_joins_later_gets_the_order_too(sites):
    erase(sites, HOST, keep_out=True)

    sites.join("new", placed(SPLIT.test[:100], HOST, OTHER))
    sites.settle()

    assert sites.devices["new"].rows.total() == 50


def test_a_lost_disk_cannot_be_searched_so_what_it_taught_goes(sites):
    sites.reimage("d0", SITES[2])
    sites.settle()

    request = erase(sites, HOST)

    assert request.subjects == ["d0", "d1"]
    assert request.removal.unconfirmed == [sites.store.members["d0"].pseudonym]


def test_a_restore_repeats_the_erasure(tmp_path, small_trees):
    fleet = trained(tmp_path, SITES, OWN)
    operator(fleet).backup(tmp_path / "backup")
    erase(fleet, HOST, reference="case 7")
    clean = fleet.model.digest

    with closing(restored(fleet, tmp_path / "backup")) as again:
        repeated = again.store.requests[2]
        assert (repeated.repeats, repeated.asked.reference) == (1, "case 7")
        assert (repeated.removal.strength, repeated.subjects) == ("exact", ["d0", "d1"])
        assert not holds_address(again.folder)
        again.join("new", placed(SPLIT.test[:2], HOST))
        again.train(hold=True)
        again.promote()
        assert (again.devices["new"].rows.total(), again.model.digest) == (0, clean)


def test_the_exact_model_erases_its_own_rows_and_the_devices(tmp_path):
    with closing(exact_fleet(tmp_path)) as fleet:
        operator(fleet).add_rows(records(placed(SPLIT.test[:100], HOST)))
        fleet.join("d0", SITES[0])
        fleet.train(from_scratch=True, hold=True)
        fleet.promote()

        removal = erase(fleet, HOST).removal

        assert (removal.strength, removal.is_final, removal.is_shown) == ("exact", True, False)
        assert (removal.erased.found.flows, removal.erased.own.flows) == (200, 100)
        assert removal.erased.own.unsearched == len(SPLIT.coordinator)
        assert not holds_address(fleet.folder)


def test_on_a_network_the_receipt_says_what_was_shown_and_what_was_not_searched(hasty, tmp_path):
    fleet = hasty()
    fleet.add("d0", placed(SPLIT.devices[0], HOST, OTHER))
    fleet.settle()

    first, second = erase(fleet, HOST), erase(fleet, HOST)

    assert (first.removal.method, first.subjects) == ("subtract", ["d0"])
    assert not first.removal.forgetting_shown
    assert operator(fleet).status().incomplete_requests == [1, 2]
    assert first.removal.erased.found.unsearched > sum(map(len, SPLIT.devices[1:]))
    page = page_of(fleet, first, tmp_path / "bundle")
    assert "carried out only in part" in page
    assert "could not be searched" in page
    assert (second.removal.method, second.removal.erased.earlier_traces) == ("discard", True)
    third = erase(fleet, HOST, strict=True).removal
    assert (third.method, third.erased.earlier_traces) == ("retrain", False)


def test_a_device_withdraws_an_address_by_itself(sites):
    select = partial(Selector.of, addresses=[HOST])

    for name, flows, subjects in (("d0", 100, 1), ("d2", 0, 0)):
        device = sites.devices[name]
        asked = withdrawing.withdraw_selected(device, select, reference="mine")
        assert withdrawing.withdraw_selected(device, select) == asked
        sites.settle()

        file = device.folder / f"receipts/request-{device.withdrawals[asked].request}.json"
        key, opening = device.folder / "coordinator.pub", device.withdrawals[asked].opening
        removal = verify(file, key, address=HOST, opening=opening).removal
        assert not removal.request.selector.covers(HOST)
        assert (removal.erased.found.flows, len(removal.erased.affected)) == (flows, subjects)
        assert (removal.request.reference, removal.request.role) == ("mine", "device")
        assert not holds_address(device.folder)
    assert totals(sites) == [230, 330, 300, 300]


def test_the_agent_withdraws_flows_that_have_aged(sites):
    Device(sites.devices["d2"].folder).limit(keep_days=30)

    sites.settle()
    sites.settle()

    (request,) = operator(sites).requests()
    assert (request.state, request.removal.erased.found.flows) == ("deployed", 300)


def test_a_count_asks_each_site_and_deletes_nothing(sites):
    sites.stop("d3")
    sites.service.answer_query(count := Count(Selector.of(bytes(16), [HOST]), list(sites.devices)))

    assert count.found == {"d0": Found(100), "d1": Found(100), "d2": Found(0)}
    unserved = operator(sites).erase([HOST], dry_run=True)
    assert {site.why_not for site in unserved.searches} == {"nobody serves"}
    assert (totals(sites), len(sites.store.requests)) == ([330, 330, 300, 300], 0)


def test_a_fleet_without_origins_is_told_before_anything_is_queued(forest):
    untimed = placed(synthetic_dataset(50, seed=9).flows, OTHER)
    untimed.origins[:, 0] = 0
    with pytest.raises(WrongState, match="no stored flow has addresses"):
        operator(forest).erase([HOST], wait=False)
    forest.add("d0", untimed)
    forest.settle()
    with pytest.raises(WrongState, match="no stored flow has times"):
        operator(forest).erase(since=START - timedelta(days=1), wait=False)
    with pytest.raises(InvalidInput, match="one line"):
        operator(forest).erase([HOST], reference="two\nlines", wait=False)
    assert not operator(forest).requests()


def test_the_receipt_opens_only_to_its_address_and_the_page_names_nobody(sites, tmp_path):
    sites.stop("d3")
    request = erase(sites, "198.51.100.64/30", reference="<b>R&D</b>")
    page, key = page_of(sites, request, tmp_path / "bundle"), sites.folder / "fleet/coordinator.pub"

    assert verify(tmp_path / "bundle", key, address=f"::ffff:{HOST}").removal == request.removal
    with pytest.raises(Unmet, match="not about"):
        verify(tmp_path / "bundle", key, address=OTHER)
    with pytest.raises(InvalidInput, match="only the request's opening"):
        verify(request_file := tmp_path / "bundle/receipt.json", key, address=HOST)
    opening = bytes.fromhex((tmp_path / "bundle/opening.txt").read_text())
    stated = verify(request_file, key).removal.request.selector
    assert stated.opened(opening).covers(HOST)
    assert not any(each.covers(HOST) for each in (stated, stated.opened(stated.salt)))
    operator(sites).export(request.number, tmp_path / "audit", with_model=True)
    asker, auditor = ({f.name for f in (tmp_path / n).iterdir()} for n in ("bundle", "audit"))
    assert (asker - auditor, auditor - asker) == (
        {"opening.txt"},
        {"model.rescind", "descent.json"},
    )
    assert verify(shutil.make_archive(tmp_path / "a", "zip", tmp_path, "bundle"), key, address=HOST)
    assert "&lt;b&gt;R&amp;D&lt;/b&gt;" in page
    assert "198.51" not in page
    assert not any(member.pseudonym in page for member in sites.store.members.values())
