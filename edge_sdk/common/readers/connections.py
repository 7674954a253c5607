"""One set of features for a connection, whether Zeek or Suricata reported it.

It holds only what both record by default. A fleet keeps the edition that it was founded on:
`as_logged` takes each sensor at its word, and `aligned` also evens out where the two differ.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from edge_sdk.common.readers.origins import Origin
from protocol.model.encoder import Schema, Texts

_SIDE = ("packets", "bytes", "mean_size", "syn", "fin", "rst")
AS_LOGGED = ["duration", "dest_port", *(f"{end}_{x}" for end in ("src", "dest") for x in _SIDE)]
# Only the aligned edition has it, so an agent that knows no other refuses a log, for lack of it.
MARK = "midstream"
NUMERIC = [*AS_LOGGED, MARK]
CATEGORICAL = ["protocol", "service"]
LABEL = "label"
# The fields that each feature is read from.
SENSOR_FIELDS = {
    "zeek": {
        "dest_port": "id.resp_p",
        "protocol": "proto",
        MARK: "history lacks S",
        **{
            f"{end}_{name}": field
            for end, side, case in (("src", "orig", str.upper), ("dest", "resp", str.lower))
            for name, field in (
                ("packets", f"{side}_pkts"),
                ("bytes", f"{side}_ip_bytes"),
                ("mean_size", f"{side}_ip_bytes / {side}_pkts"),
                ("syn", f"history has {case('s')} or {case('h')}"),
                ("fin", f"history has {case('f')}"),
                ("rst", f"history has {case('r')}"),
            )
        },
    },
    "suricata": {
        "duration": "flow.end - flow.start",
        "protocol": "proto",
        "service": "app_proto",
        MARK: "tcp.tcp_flags_ts lacks SYN",
        **{
            f"{end}_{name}": field
            for end, way, short in (("src", "toserver", "ts"), ("dest", "toclient", "tc"))
            for name, field in (
                ("packets", f"flow.pkts_{way}"),
                ("bytes", f"flow.bytes_{way}, less link headers"),
                ("mean_size", f"flow.bytes_{way} / flow.pkts_{way}, less link headers"),
                *((flag, f"tcp.tcp_flags_{short} has {flag.upper()}") for flag in _SIDE[3:]),
            )
        },
    },
}

FIN, SYN, RST = 0x01, 0x02, 0x04
_LEAST_PAYLOAD = 46  # of an Ethernet frame. Suricata counts the padding of a shorter packet
_PROTOCOLS = {"tcp": "tcp", "udp": "udp", "icmp": "icmp", "ipv6-icmp": "icmp"}

# Where a sensor names several, the outermost comes first here.
_SERVICES = (
    "dns", "dhcp", "ntp", "snmp", "sip", "ssh", "ftp-data", "ftp", "smtp", "imap", "pop3", "ldap",
    "rdp", "rfb", "smb", "dcerpc", "krb5", "modbus", "dnp3", "quic", "tls", "mqtt", "http",
)  # fmt: skip
_ZEEK_SPELLINGS = {
    "ssl": "tls", "krb": "krb5", "krb_tcp": "krb5", "dce_rpc": "dcerpc", "dnp3_tcp": "dnp3",
    "dnp3_udp": "dnp3", "ldap_tcp": "ldap", "ldap_udp": "ldap",
}  # fmt: skip
# Suricata 7 names these only at times or only if told to, and misses a change to TLS in them.
_ZEEK_ONLY = {"ftp-data", "imap", "pop3", "ldap", "modbus", "dnp3", "xmpp", "mysql", "postgresql"}
_NAME_SERVICES = (137, 5353, 5355)  # ports of NetBIOS, mDNS and LLMNR, which Zeek calls DNS

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Side = tuple[int, int, int]  # packets, bytes from the IP header on, and TCP flags
Features = tuple[np.ndarray, Texts]  # under NUMERIC or AS_LOGGED, and CATEGORICAL


class Connection(Struct, gc=False):
    origin: Origin
    protocol: str
    ports: tuple[int, int]
    duration: float
    source: Side
    destination: Side
    service: str  # any number of names, with commas between them
    first_service: str = ""  # if it changed, as after STARTTLS
    opened: bool = False  # by a SYN that the sensor saw
    turned: bool = False  # the sensor took the sender of the first packet for the destination
    label: str | None = None


@dataclass(frozen=True)
class Log:
    """A sensor's connections, each with its line."""

    name: str
    rows: Iterator[tuple[int, Connection]]
    heading: list[str] = field(default_factory=list)  # what a reader of later lines must see first
    is_capture: bool = False


def covers(schema: Schema) -> bool:
    """Whether the fleet is one that reads sensors."""
    ours = {*NUMERIC, *CATEGORICAL}.issuperset((*schema.numeric, *schema.categorical))
    return ours and (is_aligned(schema) or len(AS_LOGGED) < 2 * len(schema.numeric))


def is_aligned(schema: Schema) -> bool:
    return MARK in schema.numeric


def protocol_and_ports(name: str, source: int, destination: int) -> tuple[str, tuple[int, int]]:
    """Zeek puts an ICMP message's type and code in place of ports."""
    protocol = _PROTOCOLS.get(name.lower(), "other")
    return protocol, (source, destination) if protocol in ("tcp", "udp") else (0, 0)


def as_logged(flows: Sequence[Connection]) -> Features:
    duration, ports, sides = _measured(flows)
    words = [(flow.protocol, _service(flow.service)) for flow in flows]
    return _numbers(duration, ports, sides), np.array(words, object)


def aligned(flows: Sequence[Connection]) -> Features:
    """Whatever only one of the sensors can tell is left out for both."""
    duration, ports, sides = _measured(flows)
    packets, sizes, flags = sides
    words = np.array(
        [(f.protocol, _shared_service(f.service, f.first_service)) for f in flows], object
    )
    protocol, service = words.T

    np.maximum(sizes, packets * _LEAST_PAYLOAD, out=sizes)

    # Without an opening SYN, Suricata keeps no session, and so neither flags nor a service.
    midstream = (protocol == "tcp") & [not flow.opened for flow in flows]
    flags[:, midstream], service[midstream] = 0, ""

    # Zeek stops the clock at the second FIN, and Suricata a round trip later.
    closed = (flags.astype(int) & FIN).all(axis=0)
    whole = np.where(duration >= 1, 2 ** np.floor(np.log2(duration.clip(1))), 0)
    duration = np.where(closed, whole, duration)

    by_port = (protocol == "udp") & (service == "") & np.isin(ports, _NAME_SERVICES).any(axis=0)
    service[by_port] = "dns"

    # Whoever spoke first is the source. Only an answer of DNS makes Suricata think otherwise.
    turned = (service != "dns") & [flow.turned for flow in flows]
    turned = np.where(packets[0] > 0, turned, packets[1] > 0)
    ports, sides = np.where(turned, ports[::-1], ports), np.where(turned, sides[:, ::-1], sides)
    return np.column_stack([_numbers(duration, ports, sides), midstream]), words


def _measured(flows: Sequence[Connection]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Durations; ports by end; and packets, bytes and flags by end. Flows are on the last axis."""
    rows = [(round(f.duration, 6), *f.ports, *f.source, *f.destination) for f in flows]
    columns = np.array(rows, np.float64).T
    return columns[0], columns[1:3], columns[3:].reshape(2, 3, -1).swapaxes(0, 1)


def _numbers(duration: np.ndarray, ports: np.ndarray, sides: np.ndarray) -> np.ndarray:
    columns = [duration, ports[1]]
    for packets, sizes, flags in sides.swapaxes(0, 1):
        means = sizes / packets.clip(1)
        # Not numpy's rounding, which differs in ties from what stored rows have.
        uneven = means % 1 > 0
        means[uneven] = [round(mean, 3) for mean in means[uneven].tolist()]
        columns += packets, sizes, means, *(flags.astype(int) & bit > 0 for bit in (SYN, FIN, RST))
    return np.column_stack(columns)


def _names(*services: str) -> set[str]:
    return {_ZEEK_SPELLINGS.get(name, name) for name in ",".join(services).lower().split(",")}


@lru_cache(4096)
def _service(*services: str) -> str:
    found = _names(*services)
    return next((service for service in _SERVICES if service in found), "")


@lru_cache(4096)
def _shared_service(*services: str) -> str:
    return _service(*services) if _ZEEK_ONLY.isdisjoint(_names(*services)) else ""
