"""A file's times and addresses are found however it writes them, or else counted as unknown."""

import time
from datetime import datetime, timezone

import pytest

from coordinator.demo.datasets import synthetic_dataset
from edge_sdk.store.folder import DeviceStore
from protocol.errors import InvalidInput
from protocol.origins import Calendar, moment
from protocol.receipts.selector import Found
from tests.places import HOST, SERVER, records

ROWS = records(synthetic_dataset(40, seed=56).flows[:4])
NOON = 1_709_553_600  # of 4 March 2024, in UTC
THE_DAY = {"since": "2024-03-04T00:00Z", "until": "2024-03-05T00:00Z"}


@pytest.fixture
def table(folder, tmp_path):
    """table(header, *cells) writes a row for each, and the device is empty."""
    DeviceStore(folder).rows.delete_all()

    def write(header, *origins, quote=""):
        rows = (",".join(map(str, row.values())) for row in ROWS)
        lines = [
            f"{quote}{o.replace(',', quote + ',', 1)},{r}"
            for o, r in zip(origins, rows, strict=False)
        ]
        (file := tmp_path / "flows.csv").write_text(
            "\n".join([",".join([header, *ROWS[0]]), *lines])
        )
        return file

    return write


@pytest.fixture
def in_tokyo(monkeypatch):
    with monkeypatch.context() as patched:
        patched.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    ("header", "when"),
    [
        ("time_flow_start_ns,src_addr,dst_addr", f"{NOON}000000000"),
        ("flowStartSeconds,sourceIPv4Address,destinationIPv4Address", NOON),
        ("FLOW_START_MILLISECONDS,IPV4_SRC_ADDR,IPV4_DST_ADDR", f"{NOON}000"),
        ("event.start,source.ip,destination.ip", "2024-03-04T12:00:00.000Z"),
        ("@timestamp,Source IP,Destination IP", "2024-03-04 1:00 PM +01:00"),
        ("TIMESTAMP_START,ip_src,ip_dst", f"{NOON}.000000"),
        ("first_switched,srcaddr,dstaddr", NOON),
    ],
)
def test_each_exporters_names_are_known(table, device, header, when):
    added = device.add(table(header, f"{when},{HOST},{SERVER}"))

    assert (added.no_address, added.no_time, added.time_zone) == (0, 0, "")
    hour = {"since": "2024-03-04T12:00Z", "until": "2024-03-04T12:01Z"}
    assert device.search([HOST], **hour) == Found(1)


@pytest.mark.parametrize("quote", ["", '"'], ids=["by the column", "row by row"])
def test_each_family_of_addresses_may_have_its_own_columns(table, device, quote):
    header = "ts,sourceIPv4Address,destinationIPv4Address,sourceIPv6Address,destinationIPv6Address"
    ends = [
        f"{HOST},{SERVER},::,::",
        "0.0.0.0,0.0.0.0,2001:db8::7,2001:db8::1",
        ",,2001:db8::7,::1",
    ]
    ends.append("0.0.0.0,0.0.0.0,,")
    file = table(header, *(f"{NOON},{each}" for each in ends), quote=quote)

    assert device.add(file).no_address == 1
    assert (device.search([HOST]), device.search(["2001:db8::7"])) == (Found(1, 1), Found(2, 1))
    assert [each.src_ip for each in device.detect(file)][:3] == [HOST, *["2001:db8::7"] * 2]


@pytest.mark.usefixtures("in_tokyo")
@pytest.mark.parametrize(("zone", "flows"), [(None, 1), ("America/Lima", 3), ("UTC", 2)])
def test_a_time_without_a_zone_is_in_the_machines_or_the_named_one(
    table, edge, folder, device, zone, flows
):
    times = ["03-03 20:00", "03-03 22:00", "03-04 08:00", "03-04 23:00"]
    file = table("ts,sa,da", *(f"2024-{each},{HOST},{SERVER}" for each in times))

    said = edge("add", file, *["--time-zone", zone] * bool(zone), "--dir", folder).err

    assert "were read in " + (zone or "this machine's zone (JST") in said
    assert device.search(**THE_DAY) == Found(flows)
    assert device.search(since="2024-03-04", until="2024-03-04", time_zone=zone) == Found(2)


@pytest.mark.parametrize(
    ("dates", "found"),
    [(None, Found(1, 3)), ("day-first", Found(3, 1)), ("month-first", Found(1, 1))],
)
def test_a_date_that_ends_in_its_year_needs_its_order(table, edge, folder, device, dates, found):
    times = ["2024-03-04T10:00Z", "04/03/2024 10:03:00 PM", "4.3.24 9:05", "1970-01-01T00:00:41Z"]
    added = device.add(table("ts,sa,da", *(f"{t},{HOST},{SERVER}" for t in times)), dates=dates)

    assert (added.no_time, device.search(**THE_DAY)) == (found.unsearched, found)
    period = "--from", "2024-03-04", "--to", "2024-03-04"
    preview = edge("withdraw", *period, "--dry-run", "--dir", folder).out
    assert f"{found.unsearched} flow" in preview.partition("cannot be searched")[0]


def test_summer_time_and_noon_are_read_rightly():
    berlin = Calendar.of("Europe/Berlin")
    written = ["2024-01-10 12:00 AM", "2024-07-10 12:00 PM", "2024-07-10T12:00Z"]

    assert [moment(each, berlin) for each in written] == [
        datetime(2024, *fields, tzinfo=timezone.utc)
        for fields in [(1, 9, 23), (7, 10, 10), (7, 10, 12)]
    ]


@pytest.mark.parametrize("terms", [("Berlin", None), ("../etc/passwd", None), (None, "european")])
def test_an_unknown_zone_or_order_is_refused(terms):
    with pytest.raises(InvalidInput, match=r"no time zone|day-first or month-first"):
        Calendar.of(*terms)
