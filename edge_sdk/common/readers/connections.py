"""One set of features for a connection, whether Zeek or Suricata reported it.

It holds only what both record by default: Zeek's `Conn::Info`, and Suricata's EVE flow event.
"""

from collections.abc import Iterable
from datetime import datetime, timezone
from functools import lru_cache
from typing import Annotated

from msgspec import Meta, Struct

_SIDE = ("packets", "bytes", "mean_size", "syn", "fin", "rst")
NUMERIC = ["duration", "dest_port", *(f"{end}_{x}" for end in ("src", "dest") for x in _SIDE)]
CATEGORICAL = ["protocol", "service"]
HEADER = [*NUMERIC, *CATEGORICAL, "time", "src_ip", "src_port", "dest_ip", "flow_id", "alerted"]
LABEL = "label"
# The fields that each feature is read from.
SENSOR_FIELDS = {
    "zeek": {
        "dest_port": "id.resp_p",
        "protocol": "proto",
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

# Those that both sensors know. Where Zeek names several, the outermost comes first here.
_SERVICES = (
    "dns", "dhcp", "ntp", "snmp", "sip", "ssh", "ftp-data", "ftp", "smtp", "imap", "pop3", "ldap",
    "rdp", "rfb", "smb", "dcerpc", "krb5", "modbus", "dnp3", "quic", "tls", "mqtt", "http",
)  # fmt: skip
_ZEEK_SPELLINGS = {
    "ssl": "tls", "krb": "krb5", "krb_tcp": "krb5", "dce_rpc": "dcerpc", "dnp3_tcp": "dnp3",
    "dnp3_udp": "dnp3", "ldap_tcp": "ldap", "ldap_udp": "ldap",
}  # fmt: skip
_PROTOCOLS = {"tcp": "tcp", "udp": "udp", "icmp": "icmp", "ipv6-icmp": "icmp"}
_FIN, _SYN, _RST = 0x01, 0x02, 0x04
_HISTORY = {"s": _SYN, "h": _SYN, "q": _SYN, "f": _FIN, "r": _RST, "i": _FIN | _RST}
_ETHERNET, _VLAN_TAG = 14, 4  # bytes of each packet, which Suricata counts and Zeek does not

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Flags = Annotated[str, Meta(pattern="^[0-9a-fA-F]{1,4}$")]
Side = tuple[int, int, int]  # packets, bytes from the IP header on, and TCP flags


def covers(columns: Iterable[str]) -> bool:
    """Whether a fleet with these numeric columns is one that reads sensors."""
    return len(NUMERIC) < 2 * len(set(NUMERIC).intersection(columns))


def _dotted(field: str) -> str:
    return field.replace("id_", "id.")


class ZeekConnection(Struct, rename=_dotted):
    ts: datetime
    id_orig_h: str
    id_orig_p: Port
    id_resp_h: str
    id_resp_p: Port
    proto: str
    conn_state: str  # not a feature, but no other log has it
    uid: str = ""
    service: str = ""
    duration: float = 0.0
    history: str = ""
    orig_pkts: Count = 0
    resp_pkts: Count = 0
    orig_ip_bytes: Count = 0
    resp_ip_bytes: Count = 0

    def cells(self) -> list[str]:
        sent, answered = _flags_in(self.history)
        source = self.orig_pkts, self.orig_ip_bytes, sent
        destination = self.resp_pkts, self.resp_ip_bytes, answered
        ends = self.id_orig_h, self.id_orig_p, self.id_resp_h, self.id_resp_p
        kind = self.proto, self.service
        return [*_cells(self.ts, self.duration, kind, ends, (source, destination)), self.uid, ""]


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


class EveFlow(Struct):
    flow_id: int
    src_ip: str
    dest_ip: str
    proto: str
    flow: _Counts
    src_port: Port = 0
    dest_port: Port = 0
    app_proto: str = ""
    vlan: list[int] | int = []
    tcp: _Tcp = _Tcp()

    def cells(self) -> list[str]:
        flow = self.flow
        frame = _ETHERNET + _VLAN_TAG * (len(self.vlan) if isinstance(self.vlan, list) else 1)
        sides = [
            (packets, max(0, size - frame * packets), int(flags, 16))
            for packets, size, flags in (
                (flow.pkts_toserver, flow.bytes_toserver, self.tcp.tcp_flags_ts),
                (flow.pkts_toclient, flow.bytes_toclient, self.tcp.tcp_flags_tc),
            )
        ]
        duration = flow.end.timestamp() - flow.start.timestamp()
        ends = self.src_ip, self.src_port, self.dest_ip, self.dest_port
        cells = _cells(flow.start, duration, (self.proto, self.app_proto), ends, sides)
        return [*cells, str(self.flow_id), "yes" if flow.alerted else "no"]


def _cells(
    start: datetime,
    duration: float,
    kind: tuple[str, str],
    ends: tuple[str, int, str, int],
    sides: Iterable[Side],
) -> list[str]:
    protocol, (source, source_port, destination, port) = _PROTOCOLS.get(kind[0].lower()), ends
    if protocol not in ("tcp", "udp"):  # Zeek puts an ICMP message's type and code there
        source_port = port = 0
    cells = [f"{duration:.6f}", str(port)]
    for packets, size, flags in sides:
        cells += str(packets), str(size), f"{size / (packets or 1):.3f}"
        cells += "01"[flags & _SYN > 0], "01"[flags & _FIN > 0], "01"[flags & _RST > 0]
    time = start.astimezone(timezone.utc).isoformat(timespec="microseconds")
    service = _service(kind[1])
    return [*cells, protocol or "other", service, time, source, str(source_port), destination]


@lru_cache(4096)
def _flags_in(history: str) -> tuple[int, int]:
    """Zeek writes the originator's packets as capitals."""
    flags = [0, 0]
    for letter in history:
        flags[letter.islower()] |= _HISTORY.get(letter.lower(), 0)
    return flags[0], flags[1]


@lru_cache(4096)
def _service(names: str) -> str:
    found = {_ZEEK_SPELLINGS.get(name, name) for name in names.lower().split(",")}
    return next((service for service in _SERVICES if service in found), "")
