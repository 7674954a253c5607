"""One set of features for a connection, whether Zeek or Suricata reported it.

It holds only what both record by default. A fleet keeps the edition that it was founded on:
`as_logged` takes each sensor at its word, and `aligned` also evens out where the two differ.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta, Struct

from edge_sdk.common.readers.lines import in_batches
from edge_sdk.common.readers.origins import RawOrigin
from edge_sdk.common.readers.tables.cells import keyword
from protocol.model.encoder import Schema, Texts

_SIDE = ("packets", "bytes", "mean_size", "syn", "fin", "rst")
AS_LOGGED = ["duration", "dest_port", *(f"{end}_{x}" for end in ("src", "dest") for x in _SIDE)]
# Only the aligned edition has it, so it tells which edition a fleet has.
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
WITH_PORTS = ("tcp", "udp")  # Zeek puts an ICMP message's type and code in place of them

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
Features = tuple[np.ndarray, Texts]  # under NUMERIC or AS_LOGGED, and CATEGORICAL
# Seconds; both ports; the source's packets and its bytes from the IP header on; the destination's.
Measures = tuple[float, int, int, int, int, int, int]


class Traits(NamedTuple):
    """What many connections share."""

    protocol: str
    service: str  # any number of names, with commas between them
    first_service: str  # if it changed, as after STARTTLS
    flags: tuple[int, int]  # of TCP, from the source and from the destination
    opened: bool  # by a SYN that the sensor saw
    turned: bool = False  # the sensor took the sender of the first packet for the destination


class Connection(Struct, gc=False):
    origin: RawOrigin
    measures: Measures
    traits: Traits
    label: str | None = None


@dataclass(frozen=True)
class Connections:
    lines: list[int]
    origins: list[RawOrigin]
    measures: np.ndarray  # with the connections on its last axis
    traits: list[Traits]
    labels: list[str]  # none, or one for each

    def by_traits(self, rule: Callable[[Traits], object], kind: type) -> np.ndarray:
        distinct, places = self._distinct
        return np.asarray(np.array(list(map(rule, distinct)), kind)[places])

    @cached_property
    def _distinct(self) -> tuple[list[Traits], np.ndarray]:
        numbers: dict[Traits, int] = {}
        places = [numbers.setdefault(each, len(numbers)) for each in self.traits]
        return list(numbers), np.array(places)


@dataclass(frozen=True)
class Log:
    name: str
    batches: Iterator[Connections]
    heading: list[str] = field(default_factory=list)  # what a reader of later lines must see first
    is_capture: bool = False


def gathered(rows: Iterable[tuple[int, Connection]]) -> Iterator[Connections]:
    """From single ones, each with its line."""
    for batch in in_batches(rows):
        lines, found = zip(*batch, strict=True)
        is_labelled = any(each.label is not None for each in found)
        yield Connections(
            list(lines),
            [each.origin for each in found],
            np.array([each.measures for each in found], np.float64).T,
            [each.traits for each in found],
            [each.label or "" for each in found] if is_labelled else [],
        )


def covers(schema: Schema) -> bool:
    """Whether the fleet is one that reads sensors."""
    ours = {*NUMERIC, *CATEGORICAL}.issuperset((*schema.numeric, *schema.categorical))
    return ours and (is_aligned(schema) or len(AS_LOGGED) < 2 * len(schema.numeric))


def is_aligned(schema: Schema) -> bool:
    return MARK in schema.numeric


@lru_cache(256)
def protocol_named(name: str) -> str:
    if not (word := keyword(name)):
        raise ValueError("it names no protocol")
    return _PROTOCOLS.get(word, "other")


def as_logged(found: Connections) -> Features:
    words = found.by_traits(lambda each: (each.protocol, _service(each.service)), object)
    return _numbers(*_measured(found)), words


def aligned(found: Connections) -> Features:
    """Whatever only one of the sensors can tell is left out for both."""
    duration, ports, sides = _measured(found)
    packets, sizes, flags = sides
    words = found.by_traits(
        lambda t: (t.protocol, _shared_service(t.service, t.first_service)), object
    )
    protocol, service = words.T

    np.maximum(sizes, packets * _LEAST_PAYLOAD, out=sizes)

    # Without an opening SYN, Suricata keeps no session, and so neither flags nor a service.
    midstream = found.by_traits(lambda each: each.protocol == "tcp" and not each.opened, bool)
    flags[:, midstream], service[midstream] = 0, ""

    # Zeek stops the clock at the second FIN, and Suricata a round trip later.
    closed = (flags.astype(int) & FIN).all(axis=0)
    whole = np.where(duration >= 1, 2 ** np.floor(np.log2(duration.clip(1))), 0)
    duration = np.where(closed, whole, duration)

    by_port = (protocol == "udp") & (service == "") & np.isin(ports, _NAME_SERVICES).any(axis=0)
    service[by_port] = "dns"

    # Whoever spoke first is the source. Only an answer of DNS makes Suricata think otherwise.
    turned = (service != "dns") & found.by_traits(lambda each: each.turned, bool)
    turned = np.where(packets[0] > 0, turned, packets[1] > 0)
    ports, sides = np.where(turned, ports[::-1], ports), np.where(turned, sides[:, ::-1], sides)
    return np.column_stack([_numbers(duration, ports, sides), midstream]), words


def _measured(found: Connections) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Durations; ports by end; and packets, bytes and flags by end. Flows are on the last axis."""
    measures, flags = found.measures, found.by_traits(lambda each: each.flags, float).T
    return (
        _rounded(measures[0], 6),
        measures[1:3],
        np.array([measures[3::2], measures[4::2], flags]),
    )


def _numbers(duration: np.ndarray, ports: np.ndarray, sides: np.ndarray) -> np.ndarray:
    columns = [duration, ports[1]]
    for packets, sizes, flags in sides.swapaxes(0, 1):
        means = _rounded(sizes / packets.clip(1), 3)
        columns += packets, sizes, means, *(flags.astype(int) & bit > 0 for bit in (SYN, FIN, RST))
    return np.column_stack(columns)


def _rounded(values: np.ndarray, digits: int) -> np.ndarray:
    """As by Python's `round`, which stored rows have, and from which numpy's differs near ties."""
    with np.errstate(all="ignore"):
        found, is_clear = values.round(digits), abs(values * 10**digits % 1 - 0.5) > 1e-3
    found[~is_clear] = [round(value, digits) for value in values[~is_clear].tolist()]
    return found


def _names(*services: str) -> set[str]:
    return {_ZEEK_SPELLINGS.get(name, name) for name in map(keyword, ",".join(services).split(","))}


@lru_cache(4096)
def _service(*services: str) -> str:
    found = _names(*services)
    return next((service for service in _SERVICES if service in found), "")


@lru_cache(4096)
def _shared_service(*services: str) -> str:
    return _service(*services) if _ZEEK_ONLY.isdisjoint(_names(*services)) else ""
