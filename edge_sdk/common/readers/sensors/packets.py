"""The IP packets of a pcap or pcapng file, without link headers and padding.

Suricata counts the bytes that were captured, and takes only some link layers, one in a file. With
bare packets it counts what Zeek does, however they were captured.
"""

import struct
from collections.abc import Iterator
from typing import IO

from edge_sdk.common.readers.reading import Remarks
from protocol.errors import InvalidInput

_SECTION = b"\n\r\r\n"
# The order of bytes, and ticks in a second.
_PCAP = {
    b"\xd4\xc3\xb2\xa1": ("<", 10**6), b"\xa1\xb2\xc3\xd4": (">", 10**6),
    b"\x4d\x3c\xb2\xa1": ("<", 10**9), b"\xa1\xb2\x3c\x4d": (">", 10**9),
}  # fmt: skip
_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE, _OLD_PACKET, _SIMPLE_PACKET, _PACKET = 1, 2, 3, 6  # blocks of pcapng
_RESOLUTION, _OFFSET = 9, 14  # options of an interface
_LARGEST_BLOCK = 2**24
_END_OF_TIME = 2**32 * 10**6

# By link type: where the EtherType is, if there is one, and where the payload begins.
_LINKS = {
    1: (12, 14), 113: (14, 16), 276: (0, 20),  # Ethernet, and Linux's two cooked forms
    12: (None, 0), 14: (None, 0), 101: (None, 0), 228: (None, 0), 229: (None, 0),  # raw IP
    0: (None, 4), 108: (None, 4),  # BSD's loopback
}  # fmt: skip
_PPP = (9, 50)
_IP, _VLAN = (b"\x08\x00", b"\x86\xdd"), (b"\x81\x00", b"\x88\xa8", b"\x91\x00")
_PPPOE, _MPLS, _PPP_IP = b"\x88\x64", b"\x88\x47", (b"\x00\x21", b"\x00\x57")

Packet = tuple[int, bytes]  # with its microseconds since 1970
Frame = tuple[int, int, bytes, int]  # link type, microseconds, what was captured, and its true size


class _CutShort(Exception):
    pass


def is_capture(head: bytes) -> bool:
    return head[:4] in _PCAP or (head[:4] == _SECTION and head[8:12] in _ORDERS)


def ip_packets(name: str, file: IO[bytes], remarks: Remarks) -> Iterator[Packet]:
    try:
        magic = _exactly(file, 4)
        for link, time, frame, size in _pcap(file, magic) if magic in _PCAP else _pcapng(file):
            if link not in _LINKS and link not in _PPP:
                raise InvalidInput(
                    f"{name} has frames of link type {link}, which cannot be read; "
                    "capture on an Ethernet, tunnel or `any` interface"
                )
            if not 0 <= time < _END_OF_TIME:
                raise ValueError("a packet's time is out of range")
            start = _payload(link, frame)
            if start is None or len(frame) < start + 20 or frame[start] >> 4 not in (4, 6):
                remarks.pass_over("frames without IP")
            else:
                yield time, _whole(frame[start:], size - start, remarks)
    except _CutShort:
        remarks.note("cut", "it ends in the middle of a packet; those before it were read")
    except (struct.error, LookupError, ValueError) as error:
        raise InvalidInput(f"{name} is a damaged capture ({error}); copy it again") from error


def _payload(link: int, frame: bytes) -> int | None:
    """Where the IP header begins."""
    if link in _PPP:
        start = 2 * frame.startswith(b"\xff\x03")
        return start + 2 if frame[start : start + 2] in _PPP_IP else None
    place, start = _LINKS[link]
    if place is None:
        return start
    kind = frame[place : place + 2]
    while kind in _VLAN:
        kind, start = frame[start + 2 : start + 4], start + 4
    if kind == _PPPOE:
        return start + 8 if frame[start + 6 : start + 8] in _PPP_IP else None
    if kind == _MPLS:
        ends = (end for end in range(start + 4, len(frame), 4) if frame[end - 2] & 1)
        return next(ends, None)
    return start if kind in _IP else None


def _whole(packet: bytes, size: int, remarks: Remarks) -> bytes:
    """As long as its header says: without padding, or with zeros for what was not captured."""
    if packet[0] >> 4 == 6:
        length = 40 + (packet[4] << 8 | packet[5])
    elif not (length := packet[2] << 8 | packet[3]):  # left to the network card to fill in
        length = min(max(size, len(packet)), 0xFFFF)
        packet = packet[:2] + length.to_bytes(2, "big") + packet[4:]
    if len(packet) < length <= size:
        remarks.note("snap", "its packets were captured in part, which may hide their services")
        return packet.ljust(length, b"\0")
    return packet[:length]


def _pcap(file: IO[bytes], magic: bytes) -> Iterator[Frame]:
    order, ticks = _PCAP[magic]
    link = struct.unpack(f"{order}16xI", _exactly(file, 20))[0] & 0xFFFF
    record = struct.Struct(f"{order}4I")
    while first := file.read(1):
        seconds, fraction, captured, size = record.unpack(first + _exactly(file, 15))
        yield link, seconds * 10**6 + fraction * 10**6 // ticks, _exactly(file, captured), size


def _pcapng(file: IO[bytes]) -> Iterator[Frame]:
    kind, order, time = _SECTION, "<", 0
    interfaces: list[tuple[int, int, int]] = []
    while kind:
        head = _exactly(file, 8)
        if kind == _SECTION:
            order, interfaces = _ORDERS[head[4:]], []
        number, length = struct.unpack(f"{order}II", kind + head[:4])
        body = (head[4:] + _exactly(file, length - 12))[:-4]
        if number == _INTERFACE:
            interfaces.append(_interface(order, body))
        elif number in (_PACKET, _OLD_PACKET):
            layout = f"{order}{'I' if number == _PACKET else 'Hxx'}4I"
            interface, high, low, captured, size = struct.unpack_from(layout, body)
            link, ticks, offset = interfaces[interface]
            time = ((high << 32 | low) + offset * ticks) * 10**6 // ticks
            yield link, time, body[20 : 20 + captured], size
        elif number == _SIMPLE_PACKET:  # it has no time
            yield interfaces[0][0], time, body[4:], struct.unpack_from(f"{order}I", body)[0]
        kind = file.read(4)


def _interface(order: str, body: bytes) -> tuple[int, int, int]:
    """Its link type, its ticks in a second, and the seconds that its clock is behind."""
    link, ticks, offset, place = struct.unpack_from(f"{order}H", body)[0], 10**6, 0, 8
    while place + 4 <= len(body):
        code, length = struct.unpack_from(f"{order}HH", body, place)
        if code == _RESOLUTION:
            ticks = (2 if body[place + 4] & 0x80 else 10) ** (body[place + 4] & 0x7F)
        elif code == _OFFSET:
            (offset,) = struct.unpack_from(f"{order}q", body, place + 4)
        place += 4 + length + -length % 4
    return link, ticks, offset


def _exactly(file: IO[bytes], count: int) -> bytes:
    if not 0 <= count <= _LARGEST_BLOCK:
        raise ValueError(f"a record claims {count:,} bytes")
    if len(data := file.read(count)) < count:
        raise _CutShort
    return data
