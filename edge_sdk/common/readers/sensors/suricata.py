"""Suricata's flow events. Their bytes include a link header, and they do not say which."""

import os
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from edge_sdk.common.readers.origins import RawOrigin, in_utc
from edge_sdk.common.readers.reading import Reading
from edge_sdk.common.readers.sensors.connections import (
    RST,
    SYN,
    WITH_PORTS,
    Connection,
    Count,
    Port,
    Traits,
    protocol_named,
)
from protocol.errors import InvalidInput

SETTING = "RESCIND_LINK_LAYER"
_ETHERNET, _VLAN_TAG = 14, 4
_LINK_LAYERS = {"ethernet": _ETHERNET, "raw": 0, "cooked": 16, "cooked2": 20, "pppoe": 22}
_ADVICE = f"set {SETTING} to {', '.join(_LINK_LAYERS)} or a number of bytes"
_TUNNELS = re.compile(r"tun|wg|tailscale|ppp|gre\d|ipip|sit\d|vti|xfrm")  # names of interfaces
_PADDED = (60, 64, 68)  # the shortest frame, before each VLAN tag was put in
_IPV4, _IPV6, _LEAST_HEADER = 20, 40, {"tcp": 20, "udp": 8, "icmp": 4}
_OVER_PPPOE = _LINK_LAYERS["pppoe"] + _IPV4 + _LEAST_HEADER["tcp"]  # the shortest such segment
_BARE = (0x02, 0xC2, 0x12, 0x52, 0x04, 0x14)  # a SYN, its answer or a reset: whole words of header

Side = tuple[int, int, int]  # packets, bytes and TCP flags
Flags = Annotated[str, Meta(max_length=4)]


class _Counts(Struct):
    start: datetime
    end: datetime
    pkts_toserver: Count
    pkts_toclient: Count
    bytes_toserver: Count
    bytes_toclient: Count
    alerted: bool = False


class _Tcp(Struct, frozen=True):
    tcp_flags_ts: Flags = "00"
    tcp_flags_tc: Flags = "00"


class _Event(Struct):
    flow_id: int
    src_ip: str
    dest_ip: str
    proto: str
    flow: _Counts
    src_port: Port = 0
    dest_port: Port = 0
    app_proto: str | None = None
    app_proto_orig: str | None = None
    in_iface: str | None = None
    vlan: list[int] | int | None = None
    ether: Any = None
    tcp: _Tcp | None = None


class Events:
    """Each flow is read by itself, so that no other flow, which anyone may send, can change it."""

    def __init__(self, reading: Reading, link_header: int | None = None) -> None:
        self._reading = reading
        self._set = _setting() if link_header is None else link_header
        self._is_doubted = False

    def connection(self, record: Mapping[str, object]) -> Connection:
        """Raises `ValueError` for a field that is missing or wrong."""
        event = msgspec.convert(record, _Event, strict=False)
        flow, tcp = event.flow, event.tcp or _Tcp()
        protocol = protocol_named(event.proto)
        ports = (event.src_port, event.dest_port) if protocol in WITH_PORTS else (0, 0)
        if protocol == "tcp" and not event.tcp:
            raise ValueError("it lacks the field 'tcp'")
        sent = flow.pkts_toserver, flow.bytes_toserver, int(tcp.tcp_flags_ts, 16)
        got = flow.pkts_toclient, flow.bytes_toclient, int(tcp.tcp_flags_tc, 16)
        header = self._link_header(event, protocol, sent, got)
        start = flow.start if flow.start.tzinfo else flow.start.replace(tzinfo=timezone.utc)
        origin = RawOrigin(
            in_utc(start), event.src_ip, str(ports[0]), event.dest_ip, str(ports[1]),
            str(event.flow_id), "yes" if flow.alerted else "no",
        )  # fmt: skip
        measures = (
            flow.end.timestamp() - flow.start.timestamp(), *ports,
            sent[0], max(0, sent[1] - header * sent[0]), got[0], max(0, got[1] - header * got[0]),
        )  # fmt: skip
        services = event.app_proto or "", event.app_proto_orig or ""
        traits = Traits(protocol, *services, (sent[2], got[2]), opened=bool(sent[2] & SYN))
        return Connection(origin, measures, traits)

    def finish(self) -> None:
        if self._is_doubted:
            remark = f"it does not show its link layer, which is taken for Ethernet; {_ADVICE}"
            self._reading.remarks.note("framing", remark)

    def _link_header(self, event: _Event, protocol: str, sent: Side, got: Side) -> int:
        """Fleets of the first edition go on counting as they did, unless there is a setting."""
        aligned = self._reading.aligned or self._set is not None
        header = _ETHERNET if self._set is None else self._set
        if event.vlan not in (None, []):
            tags = len(event.vlan) if isinstance(event.vlan, list) else 1
            # On a live interface, Linux takes the outer tag off before Suricata counts.
            header += _VLAN_TAG * (tags - bool(aligned and event.in_iface))
        least = header + (_IPV6 if ":" in event.src_ip else _IPV4) + _LEAST_HEADER.get(protocol, 0)
        # As inside a tunnel that Suricata has opened, on any interface.
        unframed = sent[1] < sent[0] * least or got[1] < got[0] * least
        if self._set is None:
            on_tunnel = event.in_iface and _TUNNELS.match(event.in_iface)
            if on_tunnel and aligned:
                return 0
            self._weigh(event, bool(unframed or on_tunnel), sent, got)
        return 0 if unframed and aligned else header

    def _weigh(self, event: _Event, unframed: bool, *sides: Side) -> None:
        """What a flow shows of the log's link layer leads to a warning, never to other sizes."""
        is_ethernet = event.in_iface not in (None, "any") or event.ether or event.vlan
        for packets, size, flags in sides:
            if packets == 1 and flags in _BARE and size not in _PADDED:
                is_ethernet = is_ethernet or (size % 4 == _ETHERNET % 4 and size < _OVER_PPPOE)
                is_pppoe = size == _OVER_PPPOE and flags & RST > 0 and not event.vlan
                unframed = unframed or size % 4 == 0 or is_pppoe
        if unframed:
            remark = f"some flows were not in plain Ethernet, so sizes may be wrong; {_ADVICE}"
            self._reading.remarks.note("other framing", remark)
        if unframed or is_ethernet:
            self._reading.remarks.note("framing", "")
        else:
            self._is_doubted = True


def _setting() -> int | None:
    if not (value := os.environ.get(SETTING, "").strip().lower()):
        return None
    if value in _LINK_LAYERS:
        return _LINK_LAYERS[value]
    if re.fullmatch(r"[0-9]{1,3}", value):
        return int(value)
    raise InvalidInput(f"there is no link layer {value[:40]!r}; {_ADVICE}")
