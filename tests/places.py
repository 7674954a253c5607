"""Give flows times and addresses, and look for an address in a folder."""

import dataclasses
import ipaddress
from datetime import datetime, timedelta, timezone
from unittest.mock import ANY

import numpy as np

from edge_sdk.common.readers.admission import Added
from protocol.origins import microseconds
from tests.support import DATASET

HOST, SERVER = "198.51.100.66", "203.0.113.201"
START = datetime(2024, 3, 4, tzinfo=timezone.utc)


def packed(address):
    return ipaddress.ip_address(address).packed


def placed(flows, *hosts, start=START):
    """One an hour, from each host in turn, to `SERVER`."""
    places = [
        (microseconds(start + timedelta(hours=n)), packed(hosts[n % len(hosts)]), packed(SERVER))
        for n in range(len(flows))
    ]
    return dataclasses.replace(flows, origins=np.array(places, object))


def unplaced(rows, known, forgotten, withdrawn=0):
    """What `add` reports of flows that have no address and no time."""
    read = rows + known + forgotten + withdrawn
    return Added(
        rows, known, forgotten, withdrawn=withdrawn, no_address=read, no_time=read, classes=ANY
    )


def records(flows):
    """As a program would give them."""
    schema, epoch = DATASET.schema, datetime.fromtimestamp(0, timezone.utc)
    found = []
    for numbers, words, label, (time, *ends) in zip(
        flows.numbers.tolist(), flows.words, flows.labels, flows.all_origins(), strict=True
    ):
        columns = [*schema.numeric, *schema.categorical, schema.label]
        record = dict(zip(columns, [*numbers, *words, label], strict=True))
        if time:
            record["time"] = (epoch + timedelta(microseconds=time)).isoformat()
        if all(ends):
            record["src_ip"], record["dest_ip"] = (str(ipaddress.ip_address(e)) for e in ends)
        found.append(record)
    return found


def holds_address(folder, address=HOST):
    """As text, or packed beside `SERVER`: four bytes alone could turn up by chance."""
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    pair = packed(address), packed(SERVER)
    return any(
        each in stored for each in (address.encode(), b"".join(pair), b"\xc4\x04".join(pair))
    )
