"""Alerts and unfamiliar flows become a few findings, which a restart keeps and an erasure ends."""

import json
import os
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from coordinator import Coordinator
from edge_sdk import Device
from edge_sdk.detection import hosts, watching
from protocol.errors import InvalidInput, NotFound
from tests.edge_sdk.watching import AtTheEnd, append, watched
from tests.sensors import Connection, connections, write_log

SCAN = connections(300, "Scan", first=5000)
SCANNER = "10.0.0.66"


@pytest.fixture
def log(tmp_path):
    return partial(write_log, tmp_path / "logs/conn.log")


def strange(count, first=5000, **others):
    """Like nothing that the fleet has seen, and answered, so no attack that it knows."""
    sizes = 4 * 10**7, 9 * 10**7
    return [
        Connection(n, "Benign", 6667, 9000.0, (30_000, 70_000), sizes, "10.0.0.9", **others)
        for n in range(first, first + count)
    ]


def kinds(found):
    return sorted((each.kind, each.host, each.direction) for each in found)


def stored(device):
    return b"".join(file.read_bytes() for file in device._folder.glob("detect.db*"))


def test_a_scan_among_ordinary_flows_is_one_finding(site, log):
    (found,) = site.find(log([*connections(3000, "Benign", first=6000), *SCAN]))
    assert (found.kind, found.host, found.severity, found.flows) == ("scan", SCANNER, "high", 300)
    assert found.summary.startswith(f"{SCANNER} is scanning 192.0.2.1 on 100 or more ports")
    assert (found.first_time[11:19], found.last_time[11:19]) == ("23:36:40", "23:41:39")
    assert [flow.src_ip for flow in found.examples] == [SCANNER] * 5


@pytest.mark.parametrize("target", ["10.0.0.5", "147.32.80.1"])
def test_an_attack_from_outside_is_its_targets_finding(site, log, target):
    probes = [
        replace(each, host=f"45.9.{n // 250}.{n % 250}", peer=target)
        for n, each in enumerate(connections(2000, "Scan"))
    ]
    (found,) = site.find(log(probes))
    assert (kinds([found]), found.severity) == ([("scan", target, "inbound")], "low")


def test_each_kind_of_behaviour_is_told_apart(site, log):
    made = [
        *connections(40, "Flood", host="10.0.0.1"),
        *connections(6, "Scan", host="10.0.0.2", pace=60.0),
        *connections(2, "Scan", host="10.0.0.3"),
        *strange(20, pace=90.0),
        *(replace(each, host="10.0.0.4") for each in strange(7)),
    ]
    found = {each.host: each for each in site.find(log(made))}
    assert {host: each.kind for host, each in found.items()} == {
        "10.0.0.1": "flood",
        "10.0.0.2": "attack",
        "10.0.0.4": "new",
        "10.0.0.9": "beacon",
    }
    assert "calls 192.0.2.1 on port 6667 about every 90 s" in found["10.0.0.9"].summary


def test_behaviour_that_goes_on_gets_a_new_finding_each_day(site, log):
    found = list(site.find(log(strange(72, pace=3600.0))))
    assert [(each.kind, each.flows) for each in found] == [("beacon", 24)] * 3
    assert len({each.id for each in found}) == 3


def test_a_flood_of_hosts_neither_grows_memory_nor_ends_a_finding(site, log, monkeypatch):
    monkeypatch.setattr(hosts, "MOST_HOSTS", 50)
    others = [replace(e, host=f"10.1.{n // 250}.{n % 250}") for n, e in enumerate(SCAN * 5)]
    found = watched(site, log([*SCAN[:100], *others, *SCAN[100:]]))
    assert (len({each.id for each in found}), found[-1].flows) == (1, 300)
    assert len(list(site._detector.journal.notes_under(""))) <= 51


def test_a_follower_reports_at_once_updates_and_survives_a_restart(site, log):
    file = log(SCAN[:6])
    first, second = watched(site, file, partial(append, file, SCAN[6:100]))
    append(file, SCAN[100:])
    (third,) = watched(Device(site._folder), file)
    assert [(f.kind, f.flows) for f in (first, second, third)] == [
        ("attack", 6),
        ("scan", 100),
        ("scan", 300),
    ]
    assert first.id == second.id == third.id
    assert watched(site, file) == []


def test_a_killed_follower_repeats_a_finding_under_its_id(site, log):
    file = log(SCAN)
    with closing(site.watch(file, AtTheEnd())) as found:
        first = next(found)
    assert [(each.id, each.flows) for each in watched(site, file)] == [(first.id, 300)]


def test_label_takes_a_findings_id(site, log):
    (found,) = site.find(file := log(strange(7)))
    assert site.label([found.id], "Benign") == 7
    assert list(site.find(file)) == []


def test_an_erasure_reaches_a_running_followers_state_and_only_that(sensors, site, log):
    file, packed = log([*SCAN[:100], *strange(7)]), bytes([10, 0, 0, 66])

    def erase():
        assert SCANNER.encode() in stored(site)
        Coordinator(sensors.store.folder).erase([SCANNER], wait=False)
        sensors.settle()

    found = watched(site, file, erase, partial(append, file, strange(3, first=5007)))
    assert SCANNER.encode() not in stored(site)
    assert packed not in stored(site)
    assert sensors.store.requests[1].removal.erased.found.remembered >= 32
    with pytest.raises(NotFound):
        site.label([next(each.id for each in found if each.host == SCANNER)], "Scan")
    assert len({each.id for each in found if each.host == "10.0.0.9"}) == 1
    assert found[-1].flows == 10


@pytest.mark.parametrize("limit", [{"keep_days": 30}, {"origins": False}])
def test_limits_on_what_is_kept_reach_the_state(sensors, site, log, limit):
    watched(site, file := log(SCAN[:100]))
    site.limit(**limit)
    sensors.settle()
    assert SCANNER.encode() not in stored(site)
    append(file, SCAN[100:])
    assert watched(site, file)
    assert SCANNER.encode() not in stored(site)


def test_a_silence_is_counted_teaches_nothing_and_can_be_removed(edge, site, log):
    file, where, before = log(SCAN), ("--dir", site._folder), site.status().rows
    edge("silence", "add", "--address", "10.0.0.64/28", "--class", "scan", *where)
    assert edge("detect", file, *where).out == ""
    (listed,) = json.loads(edge("silence", "list", "--json", *where).out)
    assert (listed["address"], listed["class"], listed["flows"]) == ("10.0.0.64/28", "Scan", 300)
    assert edge("detect", file, "--findings", *where).out == ""
    assert site.status().rows == before
    edge("silence", "remove", listed["id"], *where)
    assert json.loads(edge("detect", file, "--findings", *where).out)["kind"] == "scan"


def test_a_silence_keeps_to_its_port_its_class_and_its_time(site, log, monkeypatch):
    def alerts():
        site._detector.reload()
        return len(list(site.detect(file, only_alerts=True)))

    file, port = log(SCAN), SCAN[0].port
    site.silence(SCANNER, label="Flood")
    site.silence("192.0.2.1", port=port, until="2200-01-01")
    assert alerts() == sum(each.port != port for each in SCAN)
    monkeypatch.setattr("time.time", lambda: 8e9)
    assert alerts() == 300


@pytest.mark.parametrize(
    ("terms", "said"),
    [
        ({"address": "scanner"}, "no IP address"),
        ({"address": "10.0.0.1/8"}, "could mean"),
        ({"address": SCANNER, "port": 70_000}, "a port is"),
        ({"address": SCANNER, "until": "2020-01-01"}, "is over"),
    ],
)
def test_a_wrong_silence_is_refused(site, terms, said):
    with pytest.raises(InvalidInput, match=said):
        site.silence(**terms)
    assert site.silences() == []


def test_an_erasure_takes_a_silence_that_names_the_address(sensors, site):
    site.silence(SCANNER), site.silence("10.0.0.0/8")
    Coordinator(sensors.store.folder).erase([SCANNER], wait=False)
    sensors.settle()
    assert [each.address for each in site.silences()] == ["10.0.0.0/8"]


@pytest.mark.parametrize(("share", "left"), [(False, 300), (True, 0)])
def test_one_sites_benign_label_blinds_no_other_unless_shared(sensors, site, log, share, left):
    file, other = log(SCAN), Device(sensors.devices["new"].folder)
    own = write_log(file.with_name("own.log"), connections(3000, "Scan", first=9000))
    site.label([alert.id for alert in site.detect(own)], "Benign", share=share)
    assert not any(flow.alert for flow in site.detect(file))
    if sensors.train().state == "held":
        sensors.promote()
    assert sum(flow.alert for flow in other.detect(file)) == pytest.approx(left, abs=15)


@pytest.mark.parametrize("given", ["eve-20260304_090000.json", "eve-%Y%m%d_%H%M%S.json", "eve-*"])
def test_a_follower_goes_on_to_the_next_dated_file(site, tmp_path, given, caplog):
    def write(name, made):
        write_log(tmp_path / "logs" / f"eve-2026030{name}.json", made, "eve")

    def taken(name, *steps):
        path = tmp_path / "logs" / name.replace("*", "*.json")
        return [int(flow.flow_id) - 2**50 for flow in site.follow(path, AtTheEnd(*steps))]

    write("4_090000", SCAN[:2])
    assert taken(given, partial(write, "4_100000", SCAN[2:4])) == [5000, 5001, 5002, 5003]
    write("4_110000", SCAN[4:5]), write("5_000000", SCAN[5:6])
    assert sorted(taken("eve-20260305_000000.json")) == [5004, 5005]
    assert not [record for record in caplog.records if "truncated" in record.message]


def test_a_dated_file_is_followed_from_itself_and_not_from_before(site, tmp_path):
    for day, made in enumerate(SCAN[:3], 1):
        path = write_log(tmp_path / f"logs/conn-2026-03-0{day}.log", [made])
        os.utime(path, (day * 1000, day * 1000))
    found = site.follow(tmp_path / "logs/conn-2026-03-02.log", AtTheEnd())
    assert [flow.flow_id for flow in found] == ["C5001", "C5002"]


def test_updates_come_ever_more_seldom(site, log, monkeypatch):
    file, clock = log(SCAN[:30]), [0.0]
    monkeypatch.setattr(watching, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def grow(number):
        clock[0] += 10
        append(file, SCAN[number : number + 1])

    found = watched(site, file, *(partial(grow, number) for number in range(30, 130)))
    assert [each.flows for each in found] == [30, 31, 33, 37, 45, 61, 93, 130]
