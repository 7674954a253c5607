"""Flows of a host that is to be erased, and a look for what is left of it."""

import ipaddress
from pathlib import Path

import numpy as np

from edge_sdk.common.readers.flows import Batch
from edge_sdk.common.readers.labels import classified
from edge_sdk.store import adding
from edge_sdk.store.folder import DeviceStore
from protocol.model.encoder import Flows

_FLOWS = 50


def host_flows(like: Flows, number: int) -> tuple[str, Flows]:
    """With features that no other flow has. Sixteen bytes do not turn up in a file by chance."""
    host, flows = ipaddress.ip_address("2001:db8:5eed:f00d::") + number, like[:_FLOWS]
    places = np.array([(0, host.packed, bytes([192, 0, 2, 1]))] * len(flows), object)
    return str(host), Flows(flows.numbers + number + 1, flows.words, flows.labels, places)


def give(device: DeviceStore, flows: Flows) -> None:
    if model := device.model():
        batch = classified(Batch("", flows, list(range(len(flows)))), model.classes)
        adding.admit(device, lambda: model, model.classes.names, [batch], again=False)


def holds(folder: Path, host: str) -> bool:
    spellings = host.encode(), ipaddress.ip_address(host).packed
    files = (path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return any(each in stored for stored in files for each in spellings)
